#pragma once

#include "amaxis/core/context.h"
#include "amaxis/core/internal/pool.h"
#include "amaxis/core/internal/runtime.h"

namespace amaxis {

struct Context::Impl {
  Impl(Device device, const ContextOptions& options);

  std::unique_ptr<Runtime> runtime;
  Pool pool;
  std::function<void(std::string_view)> kernel_observer;
  std::int64_t kernel_launches = 0;
  std::int64_t host_synchronizations = 0;
};

inline Runtime& runtime(const Context& ctx) {
  return *ctx.impl()->runtime;
}

/// Every kernel reports its name here as it is queued.
inline void note_kernel(Context& ctx, std::string_view name) {
  Context::Impl& impl = *ctx.impl();
  ++impl.kernel_launches;
  if (impl.kernel_observer) impl.kernel_observer(name);
}

}  // namespace amaxis
