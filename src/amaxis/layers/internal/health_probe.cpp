#include "amaxis/layers/internal/health_probe.h"

#include <utility>

#include "amaxis/core/internal/dispatch.h"

namespace amaxis {

void HealthProbe::start(const std::shared_ptr<const Tensor>& table, std::int64_t layer) {
  table_ = table;
  layer_ = layer;
  has_weight_ = false;
}

void HealthProbe::measure(Context& ctx, Role role, CastLossJob job) {
  const std::shared_ptr<const Tensor> table = table_.lock();
  if (!table || job.x.elements() == 0) return;
  if (role == Role::weight && std::exchange(has_weight_, true)) return;
  job.total = table->data<CastLoss>() + 3 * layer_ + static_cast<int>(role);
  AMAXIS_DISPATCH(ctx, measure_cast, job);
}

}  // namespace amaxis
