#pragma once

// A Python module owns its parameters, and FSDP2 swaps them and frees their memory between calls.
// So it lends them to its C++ module, for one call at a time.

#include <memory>
#include <mutex>

#include "amaxis/torch/internal/autograd.h"
#include "amaxis/torch/internal/layer_use.h"

namespace amaxis::nn {

struct LoanTerms {
  std::shared_ptr<LayerOwner> owner;
  /// Where one of these is defined, the layer reads those FP8 codes in its parameter's place.
  Tensors codes{};
  /// The memory is gone after the call, so the layer then releases it and its casts.
  bool is_transient = false;
};

/// While it lives, `parameters` take the place of the owner's `weights()`.
class Loan {
 public:
  Loan(LoanTerms terms, Tensors parameters);
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan();

  const LoanTerms& terms() const { return terms_; }
  const Tensors& parameters() const { return parameters_; }
  const Tensors& memory() const { return memory_; }

  /// For a forward pass: `end_step` will read these weights' versions, unless they are transient.
  void remember() const;
  /// For a backward pass: points the layer at them, and takes no note of their versions.
  void bind_again() const;

  /// Lets go of the weights that were lent last, and of their casts.
  static void take_back(LayerOwner& owner);
  /// Comes before the hooks' `after_step`, and leaves the cast to the next call. Python code often
  /// edits weights after a step through `.data`, which their versions do not show.
  static void end_step(LayerOwner& owner);

 private:
  LoanTerms terms_;
  Tensors parameters_;
  Tensors memory_;
  LayerUse& use_;
  std::unique_lock<std::recursive_mutex> turn_;
};

}  // namespace amaxis::nn
