#include <cmath>

#include "amaxis/linear_attention/cpu/flush_to_zero.h"
#include "amaxis/linear_attention/internal/job.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "amaxis/linear_attention/cpu/recurrent.cpp"
#include <hwy/foreach_target.h>

#include "amaxis/core/cpu/portable_floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

// Vectors of state columns that advance together, so that their sums do not wait for each other.
constexpr int kPanelVectors = 4;
constexpr int kPanelColumns = kPanelVectors * kLanes;

struct Token {
  HWY_ALIGN float q[delta::kMaxWidth];
  HWY_ALIGN float k[delta::kMaxWidth];
  HWY_ALIGN float gate[delta::kMaxWidth];
  float beta;

  HWY_INLINE Token(const delta::Operands& in, const delta::Chunk& start, int index)
      : beta(*in.beta.at<const float>(start.place(index))) {
    for (int c = 0; c < in.k.width; c += kLanes) {
      store(fetch(in.q, start.key_place(index), c), q + c);
      store(fetch(in.k, start.key_place(index), c), k + c);
      store(exp(in.per_channel() ? fetch(in.g, start.place(index), c)
                                 : splat(*in.g.at<const float>(start.place(index)))),
            gate + c);
    }
  }
};

template <typename Body>
HWY_INLINE void for_each_in_panel(const Body& body) {
#pragma GCC unroll 4
  for (int v = 0; v < kPanelVectors; ++v) {
    body(v, v * static_cast<int>(kLanes));
  }
}

// `panel` is [K, kPanelColumns]: the state from `column` on.
HWY_INLINE void advance(const delta::RecurrentJob& job, const Token& token, Place place, int column,
                        float* panel) {
  const int channels = job.in.k.width;
  Floats u[kPanelVectors];
  Floats out[kPanelVectors];
  for_each_in_panel([&](int v, int at) HWY_ATTR { u[v] = fetch(job.in.v, place, column + at); });
  for (int c = 0; c < channels; ++c) {
    const Floats reader = splat(token.k[c] * token.gate[c]);
    for_each_in_panel([&](int v, int at) HWY_ATTR {
      u[v] = hn::NegMulAdd(load(panel + c * kPanelColumns + at), reader, u[v]);
    });
  }
  for_each_in_panel([&](int v, int /*at*/) HWY_ATTR {
    u[v] *= splat(token.beta);
    out[v] = splat(0.0f);
  });
  for (int c = 0; c < channels; ++c) {
    for_each_in_panel([&](int v, int at) HWY_ATTR {
      float* const cell = panel + c * kPanelColumns + at;
      const Floats state = hn::MulAdd(splat(token.k[c]), u[v], load(cell) * splat(token.gate[c]));
      store(state, cell);
      out[v] = hn::MulAdd(splat(token.q[c]), state, out[v]);
    });
  }
  for_each_in_panel([&](int v, int at) HWY_ATTR {
    if (job.out && column + at < job.out.width)
      deliver(out[v] * splat(job.in.scale), job.out, place, column + at);
  });
}

HWY_FLATTEN void recurrent_stream(const delta::RecurrentJob& job, std::int64_t index) {
  const delta::Stream stream(job.in, index);
  const delta::RecurrentJob::Run run = job.run_of(stream);
  HWY_ALIGN float panel[delta::kMaxWidth * kPanelColumns];
  for (int column = 0; column < job.in.v.width; column += kPanelColumns) {
    for (Place row = run.state_place; row.head < job.in.k.width; ++row.head) {
      for_each_in_panel([&](int /*v*/, int at) HWY_ATTR {
        const Floats state = run.state ? fetch(run.state, row, column + at) : splat(0.0f);
        store(run.valid ? state : splat(NAN), panel + row.head * kPanelColumns + at);
      });
    }
    for (int i = 0; i < run.tokens; ++i) {
      advance(job, Token(job.in, run.start, i), run.start.place(i), column, panel);
    }
    for (int c = 0; job.final_state && c < job.in.k.width; ++c) {
      for (int at = 0; at < std::min(kPanelColumns, job.in.v.width - column); at += kLanes) {
        deliver(load(panel + c * kPanelColumns + at), job.final_state, stream.state_place(c),
                column + at);
      }
    }
  }
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace amaxis::cpu {

HWY_EXPORT(recurrent_stream);

void delta_recurrent(Context& ctx, const delta::RecurrentJob& job) {
  note_kernel(ctx, "delta_recurrent");
  const auto kernel = AMAXIS_CPU_KERNEL(ctx, recurrent_stream);
  parallel_for(ctx, job.in.streams(), [&](std::int64_t stream, int /*worker*/) {
    flush_subnormal_results();
    kernel(job, stream);
  });
}

}  // namespace amaxis::cpu
#endif
