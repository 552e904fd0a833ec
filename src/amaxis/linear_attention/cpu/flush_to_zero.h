#pragma once

#include <hwy/base.h>
#if HWY_ARCH_X86
#include <xmmintrin.h>
#endif

namespace amaxis::cpu {

/// Products of decays pass through the subnormal range, where x86 arithmetic is many times slower.
/// Call it in a task: `parallel_for` restores the thread's settings.
inline void flush_subnormal_results() {
#if HWY_ARCH_X86
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#endif
}

}  // namespace amaxis::cpu
