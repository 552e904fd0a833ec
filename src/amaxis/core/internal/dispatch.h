#pragma once

#include "amaxis/core/internal/config.h"

// Calls cpu::function or cuda::function with the context and the arguments. A build without CUDA
// cannot make a CUDA context, so it names only the first.
#if AMAXIS_WITH_CUDA
#define AMAXIS_DISPATCH(ctx, function, ...)                              \
  ((ctx).device().is_cuda() ? ::amaxis::cuda::function(ctx, __VA_ARGS__) \
                            : ::amaxis::cpu::function(ctx, __VA_ARGS__))
#else
#define AMAXIS_DISPATCH(ctx, function, ...) ::amaxis::cpu::function(ctx, __VA_ARGS__)
#endif
