#include "amaxis/torch/internal/loan.h"

#include <algorithm>

namespace amaxis::nn {

Loan::Loan(LoanTerms terms, Tensors parameters)
    : terms_(std::move(terms)),
      parameters_(std::move(parameters)),
      memory_(parameters_),
      use_(*LayerUse::of(*terms_.owner)),
      turn_(use_.mutex) {
  for (std::size_t i = 0; i < std::min(terms_.codes.size(), memory_.size()); ++i) {
    if (terms_.codes[i].defined()) memory_[i] = terms_.codes[i];
  }
  use_.loan = this;
}

// NOLINTNEXTLINE(bugprone-exception-escape): releasing only frees memory
Loan::~Loan() {
  use_.loan = nullptr;
  if (terms_.is_transient) terms_.owner->release();
}

void Loan::remember() const {
  if (terms_.is_transient) return;
  // These aliases share the parameters' memory and versions. A reference to a parameter itself
  // would keep torch from swapping it.
  Tensors& aliases = use_.last_lent.emplace(memory_);
  for (at::Tensor& tensor : aliases) {
    if (tensor.defined()) tensor = tensor.tensor_data();
  }
}

void Loan::bind_again() const {
  LayerOwner& owner = *terms_.owner;
  std::vector<LayerOwner::Bound> now = LayerOwner::bound_to(memory_);
  if (!owner.has_moved(now) && !use_.needs_rebind) return;
  owner.rebind(current_context(memory_.front().device()), memory_);
  for (std::size_t i = 0; i < owner.bound_.size(); ++i) {
    now[i].version = owner.bound_[i].version;
  }
  owner.bound_ = std::move(now);
}

void Loan::end_step(LayerOwner& owner) {
  LayerUse& use = *LayerUse::of(owner);
  const std::scoped_lock lock(use.mutex);
  const Tensors aliases = use.last_lent.value_or(Tensors());
  owner.release();
  // The changes so far are the optimizer's, and a later one may not fit the weight's scale.
  owner.bound_ = LayerOwner::bound_to(aliases);
  use.last_lent = aliases;
  use.needs_rebind = true;
}

void Loan::take_back(LayerOwner& owner) {
  const std::scoped_lock lock(LayerUse::of(owner)->mutex);
  owner.release();
}

}  // namespace amaxis::nn
