#include "amaxis/reference/gated_delta.h"

#include <cmath>

namespace amaxis::reference {
namespace {

using Row = Eigen::RowVectorXd;

struct Step {
  std::int64_t row;
  std::int64_t key_row;
  Eigen::VectorXd decay;
  Matrix decayed;  // the state before the update
  Row error;       // v - Sᵀ k
  Matrix state;
};

Matrix zeros_like(const Matrix& matrix) {
  return Matrix::Zero(matrix.rows(), matrix.cols());
}

void solve_head(const DeltaProblem& problem, std::size_t sequence, std::int64_t head,
                const Matrix& dout, const Matrix& dfinal_state, DeltaSolution& result) {
  const auto& [q, k, v, g, beta, initial_state] = problem.in;
  const std::int64_t size = k.cols();
  const std::int64_t state_row = (sequence * problem.heads + head) * size;

  Matrix state = initial_state.middleRows(state_row, size);
  std::vector<Step> steps;
  for (std::int64_t t = problem.offsets[sequence]; t < problem.offsets[sequence + 1]; ++t) {
    Step& step = steps.emplace_back();
    step.row = t * problem.heads + head;
    step.key_row = t * problem.key_heads + head / (problem.heads / problem.key_heads);
    step.decay.resize(size);
    for (std::int64_t c = 0; c < size; ++c) {
      step.decay(c) = std::exp(g(step.row, c % g.cols()));
    }
    step.decayed = step.decay.asDiagonal() * state;
    step.error = v.row(step.row) - k.row(step.key_row).lazyProduct(step.decayed);
    state =
        step.decayed + k.row(step.key_row).transpose().lazyProduct(beta(step.row, 0) * step.error);
    result.out.row(step.row) = problem.scale * q.row(step.key_row).lazyProduct(state);
    step.state = state;
  }
  result.final_state.middleRows(state_row, size) = state;

  DeltaTensors& d = result.gradients;
  Matrix dstate = dfinal_state.middleRows(state_row, size);
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    const Row key = k.row(step->key_row);
    const Row dread = problem.scale * dout.row(step->row);
    d.q.row(step->key_row) += dread.lazyProduct(step->state.transpose());
    dstate += q.row(step->key_row).transpose().lazyProduct(dread);
    const Row du = key.lazyProduct(dstate);
    const Row derror = beta(step->row, 0) * du;
    d.k.row(step->key_row) += beta(step->row, 0) * step->error.lazyProduct(dstate.transpose()) -
                              derror.lazyProduct(step->decayed.transpose());
    d.v.row(step->row) = derror;
    d.beta(step->row, 0) = du.dot(step->error);
    dstate -= key.transpose().lazyProduct(derror);
    for (std::int64_t c = 0; c < size; ++c) {
      d.g(step->row, c % g.cols()) += dstate.row(c).dot(step->decayed.row(c));
    }
    dstate = step->decay.asDiagonal() * dstate;
  }
  d.initial_state.middleRows(state_row, size) = dstate;
}

}  // namespace

DeltaSolution gated_delta(const DeltaProblem& problem, const Matrix& dout,
                          const Matrix& dfinal_state) {
  const auto& [q, k, v, g, beta, state] = problem.in;
  DeltaSolution result{zeros_like(v),
                       zeros_like(state),
                       {zeros_like(q), zeros_like(k), zeros_like(v), zeros_like(g),
                        zeros_like(beta), zeros_like(state)}};
  for (std::size_t sequence = 0; sequence + 1 < problem.offsets.size(); ++sequence) {
    for (std::int64_t head = 0; head < problem.heads; ++head) {
      solve_head(problem, sequence, head, dout, dfinal_state, result);
    }
  }
  return result;
}

}  // namespace amaxis::reference
