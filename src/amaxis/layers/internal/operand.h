#pragma once

// A tensor as a layer's products read it: FP8 codes and their scale, or plain floats.

#include "amaxis/core/tensor.h"
#include "amaxis/fp8/internal/backend.h"

namespace amaxis {

/// FP8 tensor cores need the summed axis contiguous, so a tensor may be needed both ways.
struct Layouts {
  bool as_is = false;
  bool transposed = false;
};

/// The memory of one cast. Tensors that its layouts do not need are absent.
struct CastBuffers {
  Tensor values;      // [rows, columns]
  Tensor transposed;  // [columns, rows]
  Tensor scale;

  CastBuffers() = default;
  CastBuffers(Context& ctx, DType dtype, const Matrix& source, Layouts layouts);

  /// Runs `job` with these buffers as its outputs.
  void quantize(Context& ctx, QuantizeJob job) const;
};

/// Views of a [rows, columns] tensor, either of which may be absent.
class Operand {
 public:
  Operand(const TensorView& values, const TensorView& transposed, const TensorView& scale);
  Operand(const CastBuffers& cast) : Operand(cast.values, cast.transposed, cast.scale) {}
  explicit Operand(const Matrix& plain) : values_(plain) {}

  /// As one side of a product that sums over its columns, or over its rows.
  MatmulOperand summing_columns() const { return {values_, true, scale_}; }
  MatmulOperand summing_rows(bool native) const {
    return native ? MatmulOperand{transposed_, true, scale_}
                  : MatmulOperand{values_, false, scale_};
  }

 private:
  Matrix values_;
  Matrix transposed_;
  const float* scale_ = nullptr;
};

/// A contiguous tensor of two axes, or an absent one.
Matrix matrix_of(const TensorView& tensor);

/// Copies, or adds, between float matrices of one shape.
void convert(Context& ctx, const Matrix& from, const Matrix& to, bool accumulate = false);

/// Runs `job` for a result of any float type, which plain products alone cannot write.
void multiply(Context& ctx, MatmulJob job);

}  // namespace amaxis
