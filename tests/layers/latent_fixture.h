#pragma once

// What the tests of LatentAttention's cached and expanded forms share.

#include "amaxis/layers/latent_attention.h"
#include "layers/latent_reference.h"
#include "layers/linear_fixture.h"
#include "support/matrices.h"

namespace amaxis::test::latent_layer {

using enum DType;
using enum LatentReference::Weight;
using Sizes = LatentReference;

constexpr LayerRecipe kDelayed{.scaling = Scaling::delayed};

// The weights, or with `fill` their gradients.
struct Parameters {
  Parameters(Context& ctx, bool low_rank, DType dtype, std::optional<float> fill = {}) {
    const Shape shapes[] = {{Sizes::kQueryRank, Sizes::kWidth},
                            {Sizes::kQueryRank},
                            {Sizes::kHeads * (Sizes::kPlain + Sizes::kPositional),
                             low_rank ? Sizes::kQueryRank : Sizes::kWidth},
                            {Sizes::kLatent + Sizes::kPositional, Sizes::kWidth},
                            {Sizes::kLatent},
                            {Sizes::kHeads * (Sizes::kPlain + Sizes::kValue), Sizes::kLatent},
                            {Sizes::kWidth, Sizes::kHeads * Sizes::kValue}};
    for (int i = low_rank ? kQDown : kQ; i < kWeights; ++i) {
      std::vector<float> values =
          random_values(shapes[i].elements(), i, shapes[i].rank() == 2 ? 0.25f : 1.0f);
      if (fill) std::ranges::fill(values, *fill);
      all[i] = from_floats(ctx, values, dtype, shapes[i]);
    }
  }

  LatentAttention::Weights weights() const {
    return {all[0], all[1], all[2], all[3], all[4], all[5], all[6]};
  }
  LatentAttention::Gradients gradients(bool accumulates, const Output& input = {}) const {
    const auto to = [&](int i) { return accumulates ? accumulate(all[i]) : Output(all[i]); };
    return {input, to(0), to(1), to(2), to(3), to(4), to(5), to(6)};
  }

  std::array<Tensor, kWeights> all;
};

// A layer with one call's plan: sequences of 5 and 2 tokens.
struct Rig {
  Rig(Context& ctx, const LayerRecipe& recipe, DType dtype = f32)
      : parameters(ctx, true, f32),
        layer(ctx, recipe, "mla", parameters.weights(), {.heads = Sizes::kHeads}),
        storage(layer.add_storage(ctx, cache, dtype)),
        x(from_floats(ctx, random_values(7 * Sizes::kWidth, 10), dtype, {7, Sizes::kWidth})),
        dy(from_floats(ctx, random_values(x.elements(), 11), dtype, x.shape())),
        y(ctx, dtype, x.shape()) {
    cache.extend(ctx, {{cache.create(), 5}, {cache.create(), 2}}, plan);
  }

  std::vector<ScalingSnapshot> state(Context& ctx) {
    std::vector<ScalingSnapshot> all;
    for (const Linear* linear : layer.linears()) {
      all.push_back(linear->scaling().read(ctx));
    }
    return all;
  }

  Parameters parameters;
  LatentAttention layer;
  PagedCache cache{5, 4};
  KeyValue storage;
  PagedPlan plan;
  Tensor x, dy, y;
};

// A gradient passes through some 25 roundings, whose errors add in squares.
inline double layer_tolerance(DType dtype) {
  return 5 * tolerance_of(dtype);
}

class LatentTest : public DeviceTest {
 protected:
  LatentReference solve(const Parameters& parameters, const std::vector<std::int64_t>& offsets,
                        const TensorView& x, const TensorView& dy, bool expands = false) {
    std::array<reference::Matrix, kWeights> weights;
    for (int i = 0; i < kWeights; ++i) {
      if (parameters.all[i]) weights[i] = reference::read(ctx(), parameters.all[i]);
    }
    return {weights,      offsets, reference::read(ctx(), x), reference::read(ctx(), dy),
            projections_, expands};
  }

  void expect_close(const Parameters& got, const LatentReference& expected, double tolerance) {
    for (int i = 0; i < kWeights; ++i) {
      if (!got.all[i]) continue;
      EXPECT_TRUE(is_close(floats(got.all[i]), flat(expected.dw[i]), tolerance)) << "weight " << i;
    }
  }

  ReferenceProjections projections_;
};

}  // namespace amaxis::test::latent_layer
