#include "amaxis/torch/internal/layer_call.h"

#include <ATen/ATen.h>

#include <cmath>

#include "amaxis/torch/internal/joined_weights.h"
#include "amaxis/torch/internal/layer_parts.h"
#include "amaxis/torch/internal/layer_use.h"
#include "amaxis/torch/internal/loan.h"
#include "amaxis/torch/internal/stream_order.h"

namespace amaxis::nn {
namespace {

// Shaped as the cache, so that autograd hands the cache's FP32 gradient from call to call.
at::Tensor link_to(const at::Tensor& cache) {
  const std::vector<std::int64_t> no_strides(cache.dim(), 0);
  return at::empty_strided(cache.sizes(), no_strides, cache.options().dtype(at::kFloat));
}

void run_backward(const BackwardCall& call, const LayerBackward& backward,
                  LowerHalves lower_halves) {
  const std::size_t first_link = 1 + call.saved.size();
  Tensors joined;
  std::vector<TensorView> views = join_gradients(
      std::span(call.gradients).subspan(1, call.saved.size()), call.saved, lower_halves, joined);
  views.insert(views.begin(), view_of(call.gradients[0]));
  views.resize(views.size() + 2);
  // The cache's gradient is updated in place, and passed on to the call before.
  for (std::size_t link = 0; link + 1 < call.upstream.size(); ++link) {
    views[views.size() - 2 + link] = view_of(call.upstream[link + 1]);
    call.gradients[first_link + link] = call.upstream[link + 1];
  }
  backward(call.ctx, view_of(with_even_rows(call.upstream[0])), views);
}

// Throws if the storage has since been used under another generation of its cache.
std::function<void()> pages_check(const LayerCall& call) {
  if (call.storage == nullptr) return [] {};
  const std::int64_t own = *call.storage->generation = call.plan->generation();
  return [own, latest = call.storage->generation] {
    if (*latest == own) return;
    throw Error(
        "backward: the cache has freed or truncated a sequence since this forward pass, so its "
        "pages may be overwritten");
  };
}

}  // namespace

void set_training(Layer& layer, bool training) {
  for_each_part(layer, [&](auto& part) { part.freeze_scaling(!training); });
}

Tensors inputs_of(const LayerOwner& owner, const at::Tensor& x) {
  const Loan* const loan = LayerUse::of(owner)->loan;
  Tensors inputs = loan != nullptr ? loan->parameters() : owner.weights();
  inputs.insert(inputs.begin(), autocast(with_even_rows(x)));
  return inputs;
}

at::Tensor run_layer(const LayerCall& call, const at::Tensor& x, const LayerForward& forward) {
  const std::shared_ptr<LayerUse> use = LayerUse::of(call.owner);
  const std::scoped_lock lock(use->mutex);
  const std::shared_ptr<Layer> layer = call.owner.layer();
  Tensors inputs = inputs_of(call.owner, x);
  const Tensors weights(inputs.begin() + 1, inputs.end());
  const LoanTerms terms = use->loan != nullptr ? use->loan->terms() : LoanTerms{};
  const std::size_t first_link = inputs.size();
  if (call.storage != nullptr)
    inputs.insert(inputs.end(), call.storage->links.begin(), call.storage->links.end());
  inputs.resize(first_link + 2);
  const bool recording = needs_gradients(inputs);
  // A frozen module needs no gradients, but its scales must still follow its inputs.
  const bool observes = call.training && in_grad_mode();

  const Tensors outputs = differentiable(inputs, [&](Context& ctx) -> ForwardResult {
    std::vector<std::int64_t> sizes = x.sizes().vec();
    sizes.back() = call.outputs;
    Tensors results = {at::empty(sizes, inputs[0].options())};
    set_training(*layer, call.training);
    const LayerBackward backward =
        forward(*layer, ctx, recording || observes, view_of(inputs[0]), view_of(results[0]));
    if (recording && call.storage != nullptr) {
      results.insert(results.end(), {link_to(call.storage->k), link_to(call.storage->v)});
    }
    // x is not saved: the layer keeps its own copy, in FP8.
    return {results, weights, [=, check_pages = pages_check(call)](const BackwardCall& later) {
              const std::scoped_lock backward_lock(use->mutex);
              check_pages();
              take_over(use->last_stream, later.upstream[0].device());
              use->has_trained = true;
              set_training(*layer, observes);
              std::optional<Loan> loan;
              if (terms.owner) loan.emplace(terms, later.saved).bind_again();
              run_backward(later, backward, use->lower_halves);
            }};
  });
  if (outputs.size() > 1) call.storage->links.assign(outputs.begin() + 1, outputs.end());
  return outputs[0];
}

std::shared_ptr<const KeyValue> shared_views_of(const PagedStorage& storage) {
  struct Held {
    Tensors tensors;
    KeyValue views;
  };
  const auto held = std::make_shared<Held>(
      Held{{storage.k, storage.v}, {view_of(storage.k), view_of(storage.v)}});
  return {held, &held->views};
}

SharedSequencePlan uniform_plan(const LayerOwner& owner, const at::Tensor& x,
                                SharedSequencePlan& last) {
  const std::scoped_lock lock(LayerUse::of(owner)->mutex);
  if (!x.defined() || x.dim() < 2 || x.dim() > 3) {
    throw Error("forward: x: expected [batch, length, width] or [length, width], or a plan");
  }
  Context& ctx = current_context(x.device());
  take_over(LayerUse::of(owner)->last_stream, x.device());
  const std::int64_t sequences = x.dim() == 3 ? x.size(0) : 1;
  const bool fits = last && last->sequences() == sequences &&
                    last->tokens() == sequences * x.size(-2) &&
                    last->device_offsets().device() == ctx.device();
  if (!fits)
    last = std::make_shared<SequencePlan>(SequencePlan::uniform(ctx, sequences, x.size(-2)));
  return last;
}

at::Tensor initial_matrix(std::int64_t outputs, std::int64_t inputs) {
  const double bound = 1 / std::sqrt(static_cast<double>(inputs));
  return at::empty({outputs, inputs}).uniform_(-bound, bound);
}

void check_sizes(const std::string& layer,
                 std::initializer_list<std::pair<const char*, std::int64_t>> sizes) {
  for (const auto& [name, size] : sizes) {
    if (size <= 0)
      throw Error(c10::str("layer '", layer, "': ", name, ": expected 1 or more, got ", size));
  }
}

}  // namespace amaxis::nn
