#include "amaxis/fp8/advance.h"

#include <set>

#include "amaxis/core/copy.h"
#include "amaxis/core/internal/dispatch.h"
#include "amaxis/fp8/internal/launch.h"

namespace amaxis {

ScalingGroup::ScalingGroup(Context& ctx, const std::vector<ScalingState*>& states) {
  const Check check(ctx, "ScalingGroup");
  std::set<const ScalingState*> distinct;
  std::vector<ScalingState::Record*> records;
  for (const ScalingState* state : states) {
    const std::string name = "states[" + std::to_string(records.size()) + "]";
    if (state == nullptr) check.refuse(name, "a state", "null");
    if (!distinct.insert(state).second) check.refuse(name, "each state once", "a repeat");
    if (state->device() != ctx.device()) {
      check.refuse(name, "one on " + to_string(ctx.device()),
                   "one on " + to_string(state->device()));
    }
    records.push_back(state->record());
  }
  records_ = Tensor(ctx, DType::i64, {std::ssize(records)});
  void* table = static_cast<void*>(records.data());
  copy(ctx, TensorView(table, DType::i64, Device::cpu(), records_.shape()), records_);
}

void delayed_advance(Context& ctx, const ScalingGroup& group) {
  const Tensor& records = group.records_;
  Check(ctx, "delayed_advance").input("group", records);
  if (records.elements() == 0) return;
  AMAXIS_DISPATCH(ctx, advance, AdvanceJob{records.data<ScalingState::Record*>(), records.size(0)});
}

}  // namespace amaxis
