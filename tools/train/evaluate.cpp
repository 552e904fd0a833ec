#include "train/evaluate.h"

#include <algorithm>

#include "train/model/loss.h"

namespace amaxis::tools {

double validation_loss(Context& ctx, Model& model, const TrainFlags& flags, std::string_view text,
                       Job& job) {
  const Ranks& ranks = job.ranks();
  const Tensor bytes = upload_bytes(ctx, text);
  const std::int64_t predictions = std::ssize(text) - 1;
  const std::int64_t microbatch = flags.batch / ranks.count / flags.accumulate * flags.length;
  double total = 0;
  for (std::int64_t begin = ranks.rank * microbatch; begin < predictions;
       begin += ranks.count * microbatch) {
    const std::int64_t end = std::min(begin + microbatch, predictions);
    total += summed_loss(ctx, model, bytes.slice(0, begin, end + 1), flags.length);
  }
  return job.sum(total) / static_cast<double>(predictions);
}

}  // namespace amaxis::tools
