#pragma once

#include "amaxis/core/context.h"
#include "amaxis/core/tensor_view.h"
#include "amaxis/fp8/scaling_state.h"

namespace amaxis {

/// Where a cast writes. A value is `decode(code) * scale`, and the codes' dtype (e4m3 or e5m2) is
/// the format. Either copy of the codes may be left out. Rows may be strided, here and in `x`.
struct Fp8Output {
  TensorView codes{};       ///< shaped as x [..., columns]
  TensorView transposed{};  ///< [columns, rows], written in the same pass
  TensorView scale{};       ///< one FP32: the scale that was used
};

/// How an amax becomes a scale: `amax / (largest * 2^-margin)`, clamped to [2^-126, 2^127].
struct ScaleOptions {
  int margin = 0;  ///< 0 to 16
  bool power_of_two_scale = false;
};

/// Casts `x` (FP32, FP16 or BF16) with the scale of its own amax. The scale is 1 if `x` is empty,
/// all zero, or holds a NaN or an infinity.
void quantize_current(Context& ctx, const TensorView& x, const Fp8Output& out,
                      const ScaleOptions& options = {});

struct DelayedOptions {
  bool observe = true;  ///< false for an evaluation pass, which changes no state
};

/// Casts `x` with the role's stored scale and observes its amax, in one pass. Until the role is
/// primed, and always under `scaling: current`, the scale comes from `x` itself.
void quantize_delayed(Context& ctx, const TensorView& x, ScalingState& state, Role role,
                      const Fp8Output& out, const DelayedOptions& options = {});

/// `out = decode(codes) * scale` in FP32, FP16 or BF16. `scale` is one FP32.
void dequantize(Context& ctx, const TensorView& codes, const TensorView& scale,
                const TensorView& out);

}  // namespace amaxis
