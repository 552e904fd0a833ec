#pragma once

// The gated delta rule as the plain recurrence and its gradient. Tensors are [tokens * heads,
// size], and states [sequences * heads * K, V].

#include <cstdint>
#include <vector>

#include "amaxis/reference/matrix.h"

namespace amaxis::reference {

struct DeltaTensors {
  Matrix q;
  Matrix k;
  Matrix v;
  Matrix g;     ///< of size 1 or K
  Matrix beta;  ///< of size 1
  Matrix initial_state;
};

struct DeltaProblem {
  DeltaTensors in;
  std::vector<std::int64_t> offsets;
  std::int64_t heads;
  std::int64_t key_heads;
  double scale;
};

struct DeltaSolution {
  Matrix out;
  Matrix final_state;
  DeltaTensors gradients;
};

/// Forward and backward.
DeltaSolution gated_delta(const DeltaProblem& problem, const Matrix& dout,
                          const Matrix& dfinal_state);

}  // namespace amaxis::reference
