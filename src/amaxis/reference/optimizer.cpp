#include "amaxis/reference/optimizer.h"

#include <cmath>
#include <utility>

namespace amaxis::reference {

double gradient_norm(std::span<const Matrix> gradients) {
  double squares = 0;
  for (const Matrix& gradient : gradients) {
    squares += gradient.squaredNorm();
  }
  return std::sqrt(squares);
}

double clip_factor(double norm, double clip) {
  return clip > 0 && norm > clip ? clip / norm : 1;
}

AdamW::AdamW(Matrix initial_value, bool with_decay)
    : value(std::move(initial_value)),
      first_moment(Matrix::Zero(value.rows(), value.cols())),
      second_moment(first_moment),
      decays(with_decay) {}

void AdamW::step(const Matrix& gradient, const AdamWOptions& options) {
  const double rate = options.learning_rate;
  const double beta1 = options.beta1;
  const double beta2 = options.beta2;
  ++steps;
  first_moment = beta1 * first_moment + (1 - beta1) * gradient;
  second_moment = beta2 * second_moment + (1 - beta2) * gradient.cwiseAbs2();
  const Matrix mean = first_moment / (1 - std::pow(beta1, steps));
  const Matrix mean_square = second_moment / (1 - std::pow(beta2, steps));
  if (decays) value *= 1 - rate * options.weight_decay;
  value.array() -= rate * mean.array() / (mean_square.array().sqrt() + double{options.epsilon});
}

}  // namespace amaxis::reference
