#include "train/model/model.h"

#include <fmt/core.h>

#include "amaxis/core/copy.h"
#include "amaxis/core/error.h"
#include "amaxis/layers/embedding.h"
#include "amaxis/layers/rms_norm.h"

namespace amaxis::tools {
namespace {

struct MixerKind {
  std::string_view name;
  std::unique_ptr<Sublayer> (*make)(const Builder&, const std::string&);
};

constexpr MixerKind kMixers[] = {{"attention", make_attention_mixer},
                                 {"gated_delta", make_gated_delta_mixer},
                                 {"kda", make_kda_mixer}};

const MixerKind& mixer_kind(const std::string& name) {
  std::string known;
  for (const MixerKind& kind : kMixers) {
    if (kind.name == name) return kind;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", kind.name);
  }
  throw Error(fmt::format("--blocks: expected a list of {}, got '{}'", known, name));
}

}  // namespace

Tensor upload_bytes(Context& ctx, std::string_view text) {
  const auto* first = reinterpret_cast<const std::uint8_t*>(text.data());
  const std::vector<std::int32_t> bytes(first, first + text.size());
  Tensor tensor(ctx, DType::i32, {std::ssize(bytes)});
  copy(ctx, TensorView(bytes.data(), DType::i32, Device::cpu(), tensor.shape()), tensor);
  return tensor;
}

void validate(const ModelShape& shape) {
  for (const std::string& block : shape.blocks) {
    mixer_kind(block);
  }
  if (shape.width % (2 * shape.heads) != 0 || shape.width / shape.heads > kMaxHeadSize) {
    throw Error(fmt::format(
        "--heads: expected to cut --width {} into heads of an even size up to {}, got {}",
        shape.width, kMaxHeadSize, shape.heads));
  }
}

Architecture byte_architecture(const ModelShape& shape) {
  return {.blocks = shape.blocks,
          .vocabulary = kByteVocabulary,
          .width = shape.width,
          .mlp_width = 3 * shape.width,
          .heads = shape.heads,
          .kv_heads = shape.heads,
          .head_size = shape.width / shape.heads,
          .deterministic = !shape.nondeterministic};
}

Norm::Norm(const Builder& builder, const std::string& name)
    : gain_(builder.parameters.ones(builder.ctx, name + ".weight", builder.shape.width)),
      epsilon_(builder.shape.norm_epsilon) {}

Tensor Norm::forward(const Pass& pass, Tensor x) {
  Tensor y = pass.activations(x.size(1));
  rms_norm(pass.ctx, x, gain_.value, y, {.epsilon = epsilon_});
  if (pass.training) x_ = std::move(x);
  return y;
}

void Norm::backward(const Pass& pass, const TensorView& dy, const Output& dx) {
  const Tensor x = std::move(x_);
  rms_norm_backward(pass.ctx, x, gain_.value, dy, {.input = dx, .weight = pass.gradient(gain_)},
                    {.epsilon = epsilon_});
}

std::vector<Model::Residual> Model::make_residuals(const Builder& builder) {
  std::vector<Residual> residuals;
  for (std::size_t block = 0; block < builder.shape.blocks.size(); ++block) {
    const MixerKind& kind = mixer_kind(builder.shape.blocks[block]);
    const std::string mixer = fmt::format("blocks.{}.{}", block, kind.name);
    const std::string mlp = fmt::format("blocks.{}.mlp", block);
    residuals.push_back({Norm(builder, mixer + "_norm"), kind.make(builder, mixer)});
    residuals.push_back({Norm(builder, mlp + "_norm"), make_mlp(builder, mlp)});
  }
  return residuals;
}

Model::Model(const Builder& builder)
    : width_(builder.shape.width),
      vocabulary_(builder.shape.vocabulary),
      tied_head_(builder.shape.tied_head),
      embedding_(builder.parameters.normal(builder.ctx, "embedding.weight", {vocabulary_, width_})),
      residuals_(make_residuals(builder)),
      final_norm_(builder, "norm"),
      head_(tied_head_ ? Projection(builder, "head", embedding_)
                       : Projection(builder, "head", width_, vocabulary_)) {}

Tensor Model::forward(const Pass& pass, const TensorView& ids) {
  Tensor stream = pass.activations(width_);
  embedding(pass.ctx, ids, embedding_.value, stream);
  for (Residual& residual : residuals_) {
    Tensor next = pass.activations(width_);
    cast(pass.ctx, stream, next);
    residual.sublayer->forward(pass, residual.norm.forward(pass, std::move(stream)),
                               accumulate(next));
    stream = std::move(next);
  }
  Tensor logits(pass.ctx, DType::f32, {pass.plan.tokens(), vocabulary_});
  head_.forward(pass, final_norm_.forward(pass, std::move(stream)), logits);
  return logits;
}

void Model::backward(const Pass& pass, const TensorView& ids, const TensorView& d_logits) {
  const Tensor d_stream = pass.activations(width_);
  final_norm_.backward(pass, head_.backward(pass, d_logits), d_stream);
  for (auto residual = residuals_.rbegin(); residual != residuals_.rend(); ++residual) {
    residual->norm.backward(pass, residual->sublayer->backward(pass, d_stream),
                            accumulate(d_stream));
  }
  // A tied head has already written its share of the table's gradient.
  const Output d_table = tied_head_ ? accumulate(embedding_.gradient) : pass.gradient(embedding_);
  embedding_backward(pass.ctx, ids, d_stream, d_table);
}

void Model::start_decoding(Context& ctx, PagedCache& cache) {
  for (const Residual& residual : residuals_) {
    residual.sublayer->start_decoding(ctx, cache);
  }
}

std::vector<Linear*> Model::linears() {
  std::vector<Linear*> all;
  for (const Residual& residual : residuals_) {
    const std::vector<Linear*> own = residual.sublayer->linears();
    all.insert(all.end(), own.begin(), own.end());
  }
  all.push_back(head_.linear());
  return all;
}

}  // namespace amaxis::tools
