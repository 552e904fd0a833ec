#pragma once

// Gradient clipping and AdamW as plain maths, for finite gradients.

#include <span>

#include "amaxis/optim_hooks/adamw.h"
#include "amaxis/reference/matrix.h"

namespace amaxis::reference {

double gradient_norm(std::span<const Matrix> gradients);

/// A `clip` of 0 does not clip.
double clip_factor(double norm, double clip);

/// One parameter and its optimizer state.
struct AdamW {
  explicit AdamW(Matrix initial_value, bool with_decay = true);

  void step(const Matrix& gradient, const AdamWOptions& options);

  Matrix value;
  Matrix first_moment;
  Matrix second_moment;
  bool decays;
  int steps = 0;
};

}  // namespace amaxis::reference
