// Causal attention, on BF16 tensors.
#include "amaxis/attention/attention.h"

#include "bench/benchmark.h"

namespace amaxis::tools {
namespace {

enum class Passes : std::uint8_t { forward, both, both_deterministic };

template <Passes kPasses>
void time_attention(Bench& bench) {
  Context& ctx = bench.ctx();
  const Shape shape{bench.size("batch"), bench.size("tokens"), bench.size("heads"),
                    bench.size("size")};
  const auto random = [&] { return bench.random(DType::bf16, shape); };
  const Tensor q = random(), k = random(), v = random(), out = random(), dout = random();
  const Tensor dq = random(), dk = random(), dv = random();
  const Tensor lse(ctx, DType::f32, {shape[0], shape[1], shape[2]});
  const AttentionOptions options{.causal = Causal::top_left,
                                 .deterministic = kPasses == Passes::both_deterministic};
  const std::int64_t products = kPasses == Passes::forward ? 2 : 7;  // each of half a square
  bench.measure({.flops = products * shape.elements() * bench.size("tokens")}, [&] {
    attention(ctx, {q, k, v}, {out, lse}, options);
    if (kPasses == Passes::forward) return;
    attention_backward(ctx, {q, k, v}, {out, lse}, dout, {dq, dk, dv}, options);
  });
}

}  // namespace

std::vector<Benchmark> attention_benchmarks() {
  const std::vector<Dimension> dense = attention_dimensions();
  constexpr bool kGpuOnly = true;
  return {
      {"attention", time_attention<Passes::both>, dense},
      {"attention_forward", time_attention<Passes::forward>, dense, kGpuOnly},
      {"attention_deterministic", time_attention<Passes::both_deterministic>, dense, kGpuOnly},
  };
}

}  // namespace amaxis::tools
