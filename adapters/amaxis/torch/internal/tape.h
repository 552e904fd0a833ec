#pragma once

// What a forward pass leaves for its backward pass, for autograd's nodes and for compiled graphs.

#include <optional>

#include "amaxis/torch/internal/autograd.h"

namespace amaxis::nn {

struct Tape {
  struct Input {
    std::vector<std::int64_t> sizes;
    at::TensorOptions options;
  };
  /// The type of each input's gradient, or none if it is not wanted.
  using GradientTypes = std::vector<std::optional<at::ScalarType>>;

  Tape(const Tensors& given, std::function<void(const BackwardCall&)> pass);

  /// Refuses a handle that has lost its tape.
  static std::shared_ptr<Tape> of(const at::Tensor& handle);

  Tensors run(const Tensors& saved, const Tensors& upstream, const GradientTypes& types) const;

  std::vector<std::optional<Input>> inputs;
  std::function<void(const BackwardCall&)> backward;

  // Only from a `Recorder`. Each saved tensor is either kept, or one of those that come again.
  Tensors kept{};
  std::vector<std::optional<std::size_t>> comes_again_as{};
};

/// Runs the inside of a custom operator, whose gradients torch.compile has already arranged. While
/// it lives, this thread's `differentiable` gives it the pass, and makes no node.
class Recorder {
 public:
  /// `wanted` tells which inputs need a gradient, and `grad_mode` is the caller's.
  Recorder(std::vector<bool> wanted, bool grad_mode);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  static Recorder* current();

  bool grad_mode() const { return grad_mode_; }
  bool wants(std::size_t position) const { return position < wanted_.size() && wanted_[position]; }
  void take(const Tensors& inputs, ForwardResult& result);

  /// The tape's handle. A compiled graph may reuse its own tensors' memory, so those that the
  /// backward pass reads are not kept: `replay` must be given them `again`.
  at::Tensor finish(const Tensors& again);
  static Tensors replay(const at::Tensor& handle, const Tensors& again, const Tensors& upstream,
                        const Tape::GradientTypes& types);

 private:
  std::vector<bool> wanted_;
  bool grad_mode_;
  std::shared_ptr<Tape> tape_;
};

}  // namespace amaxis::nn
