#pragma once

#include <torch/nn/cloneable.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "amaxis/core/tensor_file.h"
#include "amaxis/layers/layer.h"
#include "amaxis/recipe/recipe.h"
#include "amaxis/torch/interop.h"

namespace amaxis::nn {

struct LayerUse;
class Loan;
class OwnerState;

/// The amaxis layer behind a module. It follows the module's parameters when they move or change.
class LayerOwner {
 public:
  virtual ~LayerOwner() = default;

  /// It is made at first use, since a recipe may need the device that the module moves to.
  /// `after_step` says that changes to the weights since the last call are an optimizer's.
  std::shared_ptr<Layer> layer(bool after_step = false);

  /// Gives a clone a name of its own, so that it can stand beside its original. The scaling state
  /// starts afresh. Call it before making hooks.
  virtual void rename(std::string name);

  /// The parameters, in a fixed order. Those left out are undefined, but never the first.
  virtual std::vector<at::Tensor> weights() const = 0;

  /// That of the parameters.
  at::Device weights_device() const;

 protected:
  LayerOwner(Recipe recipe, std::string name);

  /// Makes `layer` if it is null, and otherwise rebinds it.
  virtual void bind(Context& ctx, std::span<const TensorView> weights,
                    std::shared_ptr<Layer>& layer) const = 0;

  /// Lets go of the memory that the parameters had before.
  void follow_move();
  /// Gives a copy of a module a layer of its own, with the same scaling state.
  void part_from_original();
  void save_scaling(torch::serialize::OutputArchive& archive) const;
  /// Refuses a damaged or foreign state. An archive may have none.
  std::optional<TensorFile> read_scaling(torch::serialize::InputArchive& archive) const;
  void set_scaling(std::optional<TensorFile> state);

  Recipe recipe_;
  std::string layer_name_;

 private:
  friend struct LayerUse;
  friend class Loan;
  friend class OwnerState;

  // A weight as the layer last saw it.
  struct Bound {
    c10::Storage memory;
    TensorView view;
    std::int64_t version = 0;
  };

  std::optional<TensorFile> scaling_state() const;
  TensorFile initial_state(Context& ctx) const;
  // The tensors that the layer reads. Lent ones are there only during their loan.
  std::vector<at::Tensor> memory() const;
  static std::vector<Bound> bound_to(const std::vector<at::Tensor>& tensors);
  bool has_moved(const std::vector<Bound>& now) const;
  void rebind(Context& ctx, const std::vector<at::Tensor>& tensors);
  void follow(Context& ctx, const std::vector<at::Tensor>& tensors, bool after_step);
  void release();
  void apply(Context& ctx, const std::optional<TensorFile>& state);

  std::shared_ptr<LayerUse> use_;
  std::shared_ptr<Layer> layer_;
  std::vector<Bound> bound_;
  std::vector<TensorView> views_;   // what the layer has
  std::vector<at::Tensor> joined_;  // copies behind some of those
  at::Device device_ = at::kCPU;
  std::optional<TensorFile> loaded_;  // until there is a layer to take it
};

/// A module whose scaling state is saved, loaded, moved and cloned with its parameters.
template <typename Derived>
class Fp8Module : public torch::nn::Cloneable<Derived>, public LayerOwner {
 public:
  void reset() final {
    part_from_original();
    register_weights();
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    torch::nn::Module::save(archive);
    save_scaling(archive);
  }
  void load(torch::serialize::InputArchive& archive) override {
    std::optional<TensorFile> state = read_scaling(archive);
    torch::nn::Module::load(archive);
    set_scaling(std::move(state));
  }

  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override {
    torch::nn::Module::to(device, dtype, non_blocking);
    follow_move();
  }
  void to(torch::Dtype dtype, bool non_blocking = false) override {
    torch::nn::Module::to(dtype, non_blocking);
    follow_move();
  }
  void to(torch::Device device, bool non_blocking = false) override {
    torch::nn::Module::to(device, non_blocking);
    follow_move();
  }

  void pretty_print(std::ostream& stream) const override {
    stream << this->name() << '(' << layer_name_ << ')';
  }

 private:
  friend Derived;
  Fp8Module(Recipe recipe, std::string name) : LayerOwner(std::move(recipe), std::move(name)) {}

  virtual void register_weights() = 0;
};

}  // namespace amaxis::nn
