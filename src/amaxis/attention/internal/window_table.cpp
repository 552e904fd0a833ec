#include "amaxis/attention/internal/window_table.h"

#include "amaxis/core/internal/dispatch.h"

namespace amaxis::flash {

Tensor avoid_unseen_pages(Context& ctx, const PagedPlanImpl& plan, Layout& layout) {
  if (!layout.has_window() || layout.queries.tokens < 2 || layout.pages.table_width == 0) return {};
  // A replay may bring queries at any positions.
  if (plan.widest_step - layout.reach < plan.page_size && !is_capturing(ctx)) return {};
  Tensor table(ctx, DType::i32, {layout.queries.count, layout.pages.table_width});
  const WindowTableJob job{layout, table.data<std::int32_t>()};
  AMAXIS_DISPATCH(ctx, write_window_table, job);
  layout.pages.table = job.table;
  return table;
}

}  // namespace amaxis::flash
