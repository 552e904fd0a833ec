#pragma once

#include <Eigen/Core>

#include "amaxis/core/context.h"
#include "amaxis/core/tensor_view.h"

namespace amaxis::reference {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// A tensor of any dtype and strides as [rows, last axis]. Waits for the stream.
Matrix read(Context& ctx, const TensorView& tensor);

}  // namespace amaxis::reference
