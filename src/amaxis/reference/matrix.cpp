#include "amaxis/reference/matrix.h"

#include <algorithm>

#include "amaxis/core/copy.h"

namespace amaxis::reference {

Matrix read(Context& ctx, const TensorView& tensor) {
  const std::vector<float> values = to_floats(ctx, tensor);
  const bool scalar = tensor.rank() == 0;
  Matrix matrix(scalar ? 1 : tensor.shape().with(-1, 1).elements(), scalar ? 1 : tensor.size(-1));
  std::copy(values.begin(), values.end(), matrix.data());
  return matrix;
}

}  // namespace amaxis::reference
