// The one definition of how products become logits. Each back end includes this inside its
// namespace, after it has defined `ScoreMath` and AMAXIS_SCORE_STEP.

/// In powers of two, a pair's logit is `shape(product) * factor()`. The two steps are apart so that
/// a kernel can mask and take maxima between them, and fold the factor into its exponential.
template <bool Capped>
class ScoreTransform {
  using Math = ScoreMath;
  using Values = Math::Values;

 public:
  AMAXIS_SCORE_STEP explicit ScoreTransform(const flash::Operands& in)
      : factor_((Capped ? in.softcap.limit : in.scale) * flash::kLog2E),
        steepness_(in.softcap.steepness) {}

  AMAXIS_SCORE_STEP float factor() const { return factor_; }

  /// The product itself, or under a cap tanh(scale * product / softcap). The cap turns an infinite
  /// product into NaN, or it would hide an overflow.
  AMAXIS_SCORE_STEP Values shape(Values product) const {
    if constexpr (Capped) {
      return Math::multiply_add(product, Math::all(0.0f), tanh(product * Math::all(steepness_)));
    } else {
      return product;
    }
  }

  /// For forward, where a product of -infinity would pass for a hidden key: it too becomes NaN.
  AMAXIS_SCORE_STEP Values checked_shape(Values product) const {
    if constexpr (Capped) {
      return shape(product);
    } else {
      return Math::multiply_subtract(product, Math::all(2.0f), product);
    }
  }

  /// Both steps of forward at once.
  AMAXIS_SCORE_STEP Values logit(Values product) const {
    if constexpr (Capped) {
      return shape(product) * Math::all(factor_);
    } else {
      // NOLINTNEXTLINE(misc-redundant-expression): it turns an infinite product into NaN
      return Math::multiply_add(product, Math::all(factor_), product - product);
    }
  }

  /// 2^(logit - shift), where `shift` is the row's log-sum-exp in powers of two.
  AMAXIS_SCORE_STEP Values weight(Values shaped, float shift) const {
    return Math::exp2(Math::multiply_subtract(shaped, Math::all(factor_), Math::all(shift)));
  }

  /// Takes a gradient, or a factor of one, back through the cap to `scale * product`.
  AMAXIS_SCORE_STEP Values backward(Values gradient, [[maybe_unused]] Values shaped) const {
    if constexpr (Capped) {
      return gradient * Math::multiply_add(Math::all(0.0f) - shaped, shaped, Math::all(1.0f));
    } else {
      return gradient;
    }
  }

 private:
  // Within a relative 2e-6, and exactly ±1 far out. The error is multiplied by the cap, so a GPU's
  // own tanh, for which PTX promises only 2^-11, could move a logit by 0.02 under a cap of 50. Near
  // zero the quotient would cancel, so there a series takes over.
  AMAXIS_SCORE_STEP static Values tanh(Values x) {
    const Values square = x * x;
    Values series = Math::multiply_add(square, Math::all(-0.0519f), Math::all(0.133290f));
    series = Math::multiply_add(square, series, Math::all(-1.0f / 3));
    const Values near_zero = Math::multiply_add(x * square, series, x);

    const Values growth = Math::saturating_exp2(x * Math::all(2 * flash::kLog2E));
    const Values inverse = Math::inverse(growth + Math::all(1.0f));
    const Values far_out = Math::multiply_add(inverse, Math::all(-2.0f), Math::all(1.0f));
    return Math::if_below(square, 1.0f / 16, near_zero, far_out);
  }

  float factor_;
  float steepness_;
};
