#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "amaxis/core/internal/recording.h"
#include "amaxis/layers/internal/linear_products.h"

namespace amaxis {

/// Keeps what a layer knows on the host right when a `Graph` captures and replays its calls.
class LinearReplay {
 public:
  /// The layer's own members, which stay at their addresses.
  struct Books {
    std::string_view name;
    LinearProducts& products;
    const Matrix& bias;
    std::int64_t& version;
  };

  LinearReplay(const Context& ctx, const Books& books);

  /// Each call comes here before it changes anything. `measurable`: health figures would count it.
  void note_call(const Context& ctx, bool measurable) const;
  /// The same for a call that has no context, which belongs to that of the last call.
  void note_call() const { note_part(); }

 private:
  class Part;

  Part* note_part() const;

  Books books_;
  mutable std::weak_ptr<Context::Impl> context_;
  mutable Device device_;
  Lifeline lifeline_;
};

}  // namespace amaxis
