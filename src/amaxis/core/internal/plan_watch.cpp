#include "amaxis/core/internal/plan_watch.h"

#include <utility>

#include "amaxis/core/internal/graph_runtime.h"
#include "amaxis/core/sequence_plan.h"

namespace amaxis {

struct PlanWatch::Sizes {
  std::int64_t tokens = 0;
  std::int64_t sequences = 0;
  Lifeline lifeline;

  void read(const SequencePlan& plan) {
    tokens = plan.tokens();
    sequences = plan.sequences();
  }
};

class PlanWatch::Part final : public Recording::Part {
 public:
  explicit Part(std::shared_ptr<const Sizes> sizes) : now_(std::move(sizes)), captured_(*now_) {}

  void fix_sequences() { fixes_sequences_ = true; }

  const char* obstacle() const override {
    if (now_->tokens != captured_.tokens) {
      return "expected as many tokens as the captured tensors have, got another number";
    }
    if (fixes_sequences_ && now_->sequences != captured_.sequences) {
      return "expected as many sequences as the captured states have, got another number";
    }
    return nullptr;
  }

 private:
  std::shared_ptr<const Sizes> now_;
  Sizes captured_;
  bool fixes_sequences_ = false;
};

void PlanWatch::note_use(const Context& ctx, const SequencePlan& plan, Rows rows) {
  Recording* const recording = recording_of(ctx);
  if (recording == nullptr) return;
  auto& watched = graph_runtime(ctx)->plans.sizes_;
  std::erase_if(watched, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Sizes>& entry = watched[plan.device_offsets().data()];
  const std::shared_ptr<Sizes> sizes = entry.expired() ? std::make_shared<Sizes>() : entry.lock();
  entry = sizes;
  sizes->read(plan);
  const std::string name = "SequencePlan of " + std::to_string(plan.tokens()) + " tokens in " +
                           std::to_string(plan.sequences()) + " sequences at capture";
  Part& part = recording->part<Part>(sizes->lifeline, name, sizes);
  if (rows == Rows::sequences) part.fix_sequences();
}

void PlanWatch::note_update(const Context& ctx, const SequencePlan& plan) {
  const GraphRuntime* const runtime = graph_runtime(ctx);
  if (runtime == nullptr) return;
  const auto found = runtime->plans.sizes_.find(plan.device_offsets().data());
  if (found == runtime->plans.sizes_.end()) return;
  if (const std::shared_ptr<Sizes> sizes = found->second.lock()) sizes->read(plan);
}

}  // namespace amaxis
