#include "amaxis/layers/internal/row_sums.h"

#include <algorithm>

#include "amaxis/core/internal/dispatch.h"
#include "amaxis/layers/internal/operand.h"

namespace amaxis {

void sum_rows(Context& ctx, const Matrix& rows, const Matrix& total, bool accumulate) {
  // A tree of small groups gives the device parallel work, and keeps rounding error low.
  constexpr std::int64_t kGroupSize = 128;
  if (rows.columns == 0) return;
  const std::int64_t groups = std::max<std::int64_t>(ceil_div(rows.rows, kGroupSize), 1);
  const Tensor sums(ctx, DType::f32, {groups, rows.columns});
  AMAXIS_DISPATCH(ctx, sum_row_groups, RowGroupsJob{rows, matrix_of(sums), kGroupSize});
  if (groups > 1) return sum_rows(ctx, matrix_of(sums), total, accumulate);
  convert(ctx, matrix_of(sums), total, accumulate);
}

}  // namespace amaxis
