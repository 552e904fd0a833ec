#include "train/evaluate.h"

#include <algorithm>

#include "amaxis/core/copy.h"
#include "amaxis/layers/cross_entropy.h"

namespace amaxis::tools {
namespace {

// Windows of `length`; the last may be shorter.
SequencePlan windows_of(Context& ctx, std::int64_t tokens, std::int64_t length) {
  std::vector<std::int64_t> offsets = {0};
  while (offsets.back() < tokens) {
    offsets.push_back(std::min(offsets.back() + length, tokens));
  }
  return {ctx, offsets};
}

}  // namespace

double validation_loss(Context& ctx, Model& model, const TrainFlags& flags, std::string_view text,
                       Job& job) {
  const Ranks& ranks = job.ranks();
  const Tensor bytes = upload_bytes(ctx, text);
  const Tensor loss(ctx, DType::f32, {1});
  const std::int64_t predictions = std::ssize(text) - 1;
  const std::int64_t microbatch = flags.batch / ranks.count / flags.accumulate * flags.length;
  double total = 0;
  for (std::int64_t begin = ranks.rank * microbatch; begin < predictions;
       begin += ranks.count * microbatch) {
    const std::int64_t end = std::min(begin + microbatch, predictions);
    const SequencePlan plan = windows_of(ctx, end - begin, flags.length);
    const Tensor logits = model.forward({ctx, plan}, bytes.slice(0, begin, end));
    cross_entropy(ctx, logits, bytes.slice(0, begin + 1, end + 1), {.loss = loss}, {.scale = 1.0f});
    total += to_floats(ctx, loss)[0];
  }
  return job.sum(total) / static_cast<double>(predictions);
}

}  // namespace amaxis::tools
