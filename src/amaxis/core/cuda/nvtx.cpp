// NVTX is all in its header, and calls nothing unless a profiler is attached.
#include "amaxis/core/internal/profile_range.h"

// A toolkit that was installed in parts may lack it.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define AMAXIS_NVTX(call) call
#else
#define AMAXIS_NVTX(call)
#endif

namespace amaxis::cuda {

void push_range([[maybe_unused]] const char* name) {
  AMAXIS_NVTX(nvtxRangePushA(name));
}

void pop_range() {
  AMAXIS_NVTX(nvtxRangePop());
}

}  // namespace amaxis::cuda
