#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "amaxis/core/tensor.h"
#include "check/case.h"

namespace amaxis::tools {

/// One run of a case on a device, in one of its operator's modes. It owns the tensors it hands out.
class Trial {
 public:
  Trial(Context& ctx, const Case& test, std::string_view mode)
      : ctx_(ctx), case_(test), mode_(mode) {}

  Context& ctx() const { return ctx_; }
  const Params& params() const { return case_.params; }
  std::string_view mode() const { return mode_; }

  bool has_input(const std::string& name) const;
  bool expects(const std::string& name) const { return case_.expected.contains(name); }

  TensorView host_input(const std::string& name) const;
  /// An i32 or i64 input.
  std::vector<std::int64_t> integers(const std::string& name) const;
  /// A copy on the device.
  TensorView input(const std::string& name);
  /// No tensor if the case has none of that name.
  TensorView optional_input(const std::string& name);

  /// Device memory for a result, filled with NaN. Asking for the same name again gives the result's
  /// next piece, in row-major order.
  TensorView result(const std::string& name, DType dtype, const Shape& shape);
  TensorView result_like(const std::string& name, const TensorView& other) {
    return result(name, other.dtype(), other.shape());
  }
  /// A result that starts as a copy of `initial`, which is on the host or the device.
  TensorView result_from(const std::string& name, const TensorView& initial);

  /// How each expected result is wrong or missing. Empty if the case passes.
  std::vector<std::string> faults() const;

 private:
  Context& ctx_;
  const Case& case_;
  std::string_view mode_;
  std::vector<Tensor> inputs_;
  std::map<std::string, std::vector<Tensor>> results_;
};

}  // namespace amaxis::tools
