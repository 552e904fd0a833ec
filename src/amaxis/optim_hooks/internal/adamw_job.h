#pragma once

#include <cmath>

#include "amaxis/optim_hooks/adamw.h"
#include "amaxis/optim_hooks/internal/step_check_job.h"

namespace amaxis {

/// One parameter: its gradient, and FP32 tensors of the same size.
struct AdamWEntry : ChunkedTensor {
  float* value;
  float* first_moment;
  float* second_moment;
  bool decays;
};

/// What all elements of one step share.
struct AdamWCoefficients {
  float step_size;   // learning rate / (1 - beta1^t)
  float correction;  // 1 / sqrt(1 - beta2^t)
  float retention;   // what weight decay leaves of a value
};

/// All pointers are to the device.
struct AdamWJob {
  const AdamWEntry* entries;
  std::int64_t count;
  std::int64_t chunks;
  const Verdict* verdict;
  std::int64_t* steps;
  AdamWCoefficients* coefficients;
  AdamWOptions options;
  const float* device_rate;  // if set, it takes the place of the options' rate
};

/// Counts the step and finds its coefficients, unless it is skipped.
AMAXIS_PORTABLE void begin_adamw_step(const AdamWJob& job) {
  if (job.verdict->skip != 0) return;
  const double step = static_cast<double>(++*job.steps);
  const double rate = job.device_rate != nullptr ? *job.device_rate : job.options.learning_rate;
  const double beta1 = job.options.beta1;
  const double beta2 = job.options.beta2;
  job.coefficients->step_size = static_cast<float>(rate / (1 - pow(beta1, step)));
  job.coefficients->correction = static_cast<float>(1 / sqrt(1 - pow(beta2, step)));
  job.coefficients->retention = static_cast<float>(1 - rate * job.options.weight_decay);
}

namespace cpu {
void adamw_step(Context& ctx, const AdamWJob& job);
}
namespace cuda {
void adamw_step(Context& ctx, const AdamWJob& job);
}

}  // namespace amaxis
