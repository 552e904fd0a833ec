#include "modules.h"

#include <map>

#include "amaxis/torch/internal/layer_call.h"
#include "amaxis/torch/internal/layer_use.h"
#include "amaxis/torch/torch.h"

namespace amaxis::python {
namespace {

// An Mlp on the parameters of three torch.nn.Linear, which are always lent: the weights of gate, up
// and down, no norm, and their three biases.
class FusedMlpImpl final : public torch::nn::Module, public nn::LayerOwner {
 public:
  FusedMlpImpl(const Recipe& recipe, const std::string& name, const Options& options)
      : LayerOwner(recipe, name),
        outputs_(options["outputs"]),
        gate_(gate_named(options["gate"].as<std::string>())),
        suffixes_{options["gate_up"].as<std::string>(), options["down"].as<std::string>()} {
    nn::LayerUse::of(*this)->lower_halves = {1, 5};
  }

  at::Tensor forward(const at::Tensor& x) {
    return nn::run_layer({*this, is_training(), outputs_}, x, nn::forward_of<Mlp>());
  }

  Tensors weights() const override { return {}; }

 private:
  void bind(Context& ctx, std::span<const TensorView> views,
            std::shared_ptr<Layer>& bound) const override {
    nn::bind_by_table<Mlp>(ctx, recipe_, layer_name_, views, bound, gate_, RmsNormOptions{},
                           suffixes_);
  }

  std::int64_t outputs_;
  GateFunction gate_;
  Mlp::Suffixes suffixes_;
};

template <typename Impl>
at::Tensor call_forward(Impl& module, const at::Tensor& x, const at::Tensor& structure) {
  if constexpr (std::is_same_v<Impl, nn::LinearCrossEntropyImpl>) {
    return module.logits(x);
  } else if constexpr (std::is_same_v<Impl, nn::GroupedLinearImpl>) {
    return module.forward(x, structure);
  } else if constexpr (requires { &Impl::forward_packed; }) {
    if (!structure.defined()) return module.forward(x);
    return module.forward_packed(held<const SequencePlan>(structure, "a SequencePlan"), x);
  } else {
    return module.forward(x);
  }
}

template <typename Impl, typename... Arguments>
AnyModule any_module(const Arguments&... arguments) {
  const auto module = std::make_shared<Impl>(arguments...);
  return {module, module, [module](const at::Tensor& x, const at::Tensor& structure) {
            return call_forward(*module, x, structure);
          }};
}

std::optional<RopeOptions> rope_of(const Options& layer) {
  const std::optional<Options> given = layer.nested("rope");
  if (!given) return std::nullopt;
  const Options& o = *given;
  RopeOptions rope{.dimensions = o["dimensions"],
                   .base = o["base"],
                   .frequencies = o["frequencies"].as<std::vector<double>>(),
                   .interleaved = o["interleaved"]};
  if (const std::optional<Options> stretch = o.nested("yarn")) {
    const Options& yarn = *stretch;
    rope.yarn = {.factor = yarn["factor"],
                 .original_length = yarn["original_length"],
                 .beta_fast = yarn["beta_fast"],
                 .beta_slow = yarn["beta_slow"],
                 .truncate = yarn["truncate"],
                 .mscale = yarn["mscale"],
                 .mscale_all_dim = yarn["mscale_all_dim"],
                 .attention_factor = yarn["attention_factor"].as<std::optional<double>>()};
  }
  return rope;
}

// Its own weight only tells the outputs, and takes neither memory nor random numbers.
AnyModule make_linear(const Recipe& recipe, const std::string& name, const Options& o) {
  const at::Tensor weight = at::empty({o["outputs"].as<std::int64_t>(), 0});
  return any_module<nn::LinearImpl>(recipe, name, weight, at::Tensor());
}

AnyModule make_fused_mlp(const Recipe& recipe, const std::string& name, const Options& o) {
  return any_module<FusedMlpImpl>(recipe, name, o);
}

AnyModule make_norm_linear(const Recipe& recipe, const std::string& name, const Options& o) {
  const nn::NormLinearShape shape{o["in_features"], o["out_features"], o["bias"]};
  return any_module<nn::NormLinearImpl>(recipe, name, shape, RmsNormOptions{o["epsilon"]});
}

AnyModule make_mlp(const Recipe& recipe, const std::string& name, const Options& o) {
  const nn::MlpShape shape{o["width"], o["hidden"], o["norm"], o["bias"]};
  return any_module<nn::MlpImpl>(recipe, name, shape, gate_named(o["gate"].as<std::string>()),
                                 RmsNormOptions{o["epsilon"]});
}

AnyModule make_attention(const Recipe& recipe, const std::string& name, const Options& o) {
  const nn::AttentionShape shape{.width = o["width"],
                                 .head_size = o["head_size"],
                                 .qkv_bias = o["qkv_bias"],
                                 .out_bias = o["out_bias"],
                                 .head_norms = o["head_norms"],
                                 .input_norm = o["input_norm"],
                                 .sinks = o["sinks"]};
  const Attention::Options options{.heads = o["heads"],
                                   .kv_heads = o["kv_heads"],
                                   .causal = o["causal"],
                                   .window = o["window"],
                                   .scale = o["scale"].as<std::optional<float>>(),
                                   .rope = rope_of(o),
                                   .norm_epsilon = o["norm_epsilon"],
                                   .deterministic = o["deterministic"],
                                   .softcap = o["softcap"],
                                   .output_gate = o["output_gate"],
                                   .head_norm_offset = o["head_norm_offset"]};
  return any_module<nn::AttentionImpl>(recipe, name, shape, options);
}

AnyModule make_latent_attention(const Recipe& recipe, const std::string& name, const Options& o) {
  const nn::LatentShape shape{.width = o["width"],
                              .query_rank = o["query_rank"],
                              .latent_size = o["latent_size"],
                              .plain_size = o["plain_size"],
                              .positional_size = o["positional_size"],
                              .value_size = o["value_size"],
                              .input_norm = o["input_norm"]};
  const LatentAttention::Options options{.heads = o["heads"],
                                         .scale = o["scale"].as<std::optional<float>>(),
                                         .rope = rope_of(o),
                                         .norm_epsilon = o["norm_epsilon"],
                                         .deterministic = o["deterministic"],
                                         .expands = true};
  return any_module<nn::LatentAttentionImpl>(recipe, name, shape, options);
}

AnyModule make_gated_delta(const Recipe& recipe, const std::string& name, const Options& o) {
  const nn::DeltaShape shape{.width = o["width"],
                             .heads = o["heads"],
                             .key_size = o["key_size"],
                             .value_size = o["value_size"],
                             .conv_width = o["conv_width"],
                             .gate_rank = o["gate_rank"]};
  const auto variant = named<GatedDelta::Variant>("variant", o["variant"].as<std::string>(),
                                                  {"gated_delta_net", "kda"});
  const GatedDelta::Options options{variant, o["key_heads"], o["norm_epsilon"]};
  return any_module<nn::GatedDeltaImpl>(recipe, name, shape, options);
}

AnyModule make_moe(const Recipe& recipe, const std::string& name, const Options& o) {
  const nn::MoeShape shape{o["width"], o["experts"], o["hidden"], o["shared_hidden"], o["norm"]};
  const auto scoring =
      named<Scoring>("scoring", o["scoring"].as<std::string>(), {"softmax", "sigmoid"});
  const MoeOptions options{.router = {.top_k = o["top_k"],
                                      .scoring = scoring,
                                      .normalize = o["normalize"],
                                      .scale = o["scale"],
                                      .groups = o["groups"],
                                      .top_groups = o["top_groups"]},
                           .balance_coefficient = o["balance_coefficient"],
                           .bias_rate = o["bias_rate"],
                           .epsilon = o["epsilon"]};
  return any_module<nn::MoeImpl>(recipe, name, shape, options);
}

AnyModule make_grouped_linear(const Recipe& recipe, const std::string& name, const Options& o) {
  const nn::GroupedShape shape{o["experts"], o["in_features"], o["out_features"]};
  return any_module<nn::GroupedLinearImpl>(recipe, name, shape);
}

AnyModule make_head(const Recipe& recipe, const std::string& name, const Options& o) {
  const nn::HeadShape shape{o["width"], o["vocabulary"], o["bias"], o["norm"]};
  const LinearCrossEntropyOptions options{.chunk_tokens = o["chunk_tokens"],
                                          .norm_epsilon = o["norm_epsilon"]};
  return any_module<nn::LinearCrossEntropyImpl>(recipe, name, shape, options);
}

}  // namespace

AnyModule make_module(std::string_view kind, const Recipe& recipe, const std::string& name,
                      const Options& options) {
  static const std::map<std::string_view, decltype(&make_linear)> makers = {
      {"Linear", make_linear},
      {"FusedMlp", make_fused_mlp},
      {"NormLinear", make_norm_linear},
      {"Mlp", make_mlp},
      {"Attention", make_attention},
      {"LatentAttention", make_latent_attention},
      {"GatedDelta", make_gated_delta},
      {"Moe", make_moe},
      {"GroupedLinear", make_grouped_linear},
      {"LinearCrossEntropy", make_head},
  };
  return makers.at(kind)(recipe, name, options);
}

}  // namespace amaxis::python
