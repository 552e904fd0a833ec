#pragma once

// Attention as plain maths. Tensors are [tokens * heads, size], and sequences are packed.

#include <cstdint>
#include <vector>

#include "amaxis/attention/attention.h"
#include "amaxis/attention/paged_plan.h"
#include "amaxis/reference/matrix.h"

namespace amaxis::reference {

/// For each query token, the key tokens that it sees.
using Visibility = std::vector<std::vector<std::int64_t>>;

Visibility dense_visibility(const std::vector<std::int64_t>& query_offsets,
                            const std::vector<std::int64_t>& key_offsets, Causal causal,
                            std::int64_t window);

/// A key token is a slot of the cache.
Visibility paged_visibility(const PagedBatch& batch, bool causal);

struct AttentionProblem {
  Matrix q;
  Matrix k;
  Matrix v;
  std::int64_t heads;
  std::int64_t kv_heads;
  double scale;
  Visibility visible;
};

struct AttentionSolution {
  Matrix out;
  Matrix lse;         ///< [rows, 1]
  Matrix statistics;  ///< [rows, 3]: the largest score, Σ exp(score - largest), and dout · out
  Matrix dq;
  Matrix dk;
  Matrix dv;
};

/// Forward and backward.
AttentionSolution attention(const AttentionProblem& problem, const Matrix& dout);

struct MlaProblem {
  Matrix q;
  Matrix q_pos;
  Matrix latent;
  Matrix k_pos;
  std::int64_t heads;
  double scale;
  Visibility visible;
};

struct MlaSolution {
  Matrix out;
  Matrix dq;
  Matrix dq_pos;
  Matrix dlatent;
  Matrix dk_pos;
};

MlaSolution mla(const MlaProblem& problem, const Matrix& dout);

/// Row `r` of `x` stands at `positions[r / heads]`. Its first `dimensions` elements rotate.
Matrix rope(const Matrix& x, const std::vector<std::int64_t>& positions, std::int64_t dimensions,
            double base, bool interleaved);

}  // namespace amaxis::reference
