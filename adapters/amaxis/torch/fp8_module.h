#pragma once

#include <torch/nn/cloneable.h>

#include <memory>
#include <string>
#include <vector>

#include "amaxis/core/tensor_file.h"
#include "amaxis/layers/layer.h"
#include "amaxis/recipe/recipe.h"
#include "amaxis/torch/interop.h"

namespace amaxis::nn {

/// The amaxis layer behind a module. It follows the module's parameters when they move or change.
class LayerOwner {
 public:
  virtual ~LayerOwner() = default;

  /// It is made at first use, since a recipe may need the device that the module moves to. From
  /// then on it keeps its address.
  const std::shared_ptr<Layer>& layer();

  /// The parameters, in a fixed order. Those left out are undefined, but never the first.
  virtual std::vector<at::Tensor> weights() const = 0;

 protected:
  LayerOwner(Recipe recipe, std::string name)
      : recipe_(std::move(recipe)), layer_name_(std::move(name)) {}

  /// Makes `layer` if it is null, and otherwise rebinds it.
  virtual void bind(Context& ctx, std::span<const TensorView> weights,
                    std::shared_ptr<Layer>& layer) const = 0;

  /// Lets go of the memory that the parameters had before.
  void follow_move();
  /// Gives a copy of a module a layer of its own, with the same scaling state.
  void part_from_original();
  void save_scaling(torch::serialize::OutputArchive& archive) const;
  void load_scaling(torch::serialize::InputArchive& archive);

  Recipe recipe_;
  std::string layer_name_;

 private:
  // A weight as the layer last saw it.
  struct Bound {
    c10::Storage memory;
    TensorView view;
    std::int64_t version = 0;
  };

  std::optional<TensorFile> scaling_state() const;
  void apply(Context& ctx, const std::optional<TensorFile>& state);

  std::shared_ptr<Layer> layer_;
  std::vector<Bound> bound_;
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
    torch::nn::Module::load(archive);
    load_scaling(archive);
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

 protected:
  using LayerOwner::LayerOwner;

  virtual void register_weights() = 0;
};

}  // namespace amaxis::nn
