#pragma once

// The whole libtorch adapter. See docs/libtorch.md.

#include "amaxis/torch/attention.h"
#include "amaxis/torch/functions.h"
#include "amaxis/torch/fused.h"
#include "amaxis/torch/gated_delta.h"
#include "amaxis/torch/linear.h"
#include "amaxis/torch/linear_cross_entropy.h"
#include "amaxis/torch/moe.h"
#include "amaxis/torch/operators.h"
#include "amaxis/torch/step_hooks.h"
