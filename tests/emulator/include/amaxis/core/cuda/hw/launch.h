// Emulated: the kernel is an ordinary function, which every fiber calls with its own arguments.
#pragma once

#include <cstddef>
#include <tuple>
#include <type_traits>

#include "amaxis/core/cuda/hw/builtins.h"
#include "emulator/kernel_launch.h"

namespace amaxis::cuda::hw {

inline constexpr bool kHasHopperCode = true;

template <class Param>
bool holds_host_pointer(const Param& argument) {
  static_assert(std::is_trivially_copyable_v<Param>, "kernel arguments are copied as bytes");
  if constexpr (std::is_pointer_v<Param>) {
    return emulator::is_host_pointer(static_cast<const void*>(argument));
  }
#if __has_builtin(__builtin_clear_padding)
  if constexpr (std::is_class_v<Param> && alignof(Param) >= alignof(void*)) {
    // On a copy: where padding follows a long array, g++ 12 clears the wrong bytes.
    Param cleared = argument;
    __builtin_clear_padding(&cleared);
    return emulator::contains_host_address(&argument, &cleared, sizeof(Param));
  }
#endif
  return false;
}

template <class... Params>
cudaError_t launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream, Params... args) {
  static_assert(sizeof(std::tuple<Params...>) <= 32764, "too many bytes of kernel arguments");
  const emulator::KernelLaunch launch = {
      .kernel = reinterpret_cast<const void*>(kernel),
      .grid = grid,
      .block = block,
      .shared_bytes = shared_bytes,
      .has_host_pointer = (holds_host_pointer(args) || ...),
  };
  if (const cudaError_t error = emulator::admit(launch)) return error;
  return emulator::enqueue(stream, [=] {
    if (emulator::is_replaying() && (holds_host_pointer(args) || ...)) {
      return emulator::refuse_freed_arguments();
    }
    const auto thread_body = [&] { kernel(args...); };
    return emulator::run_grid(launch, emulator::Callback(thread_body));
  });
}

inline void note_usable_bytes(void* allocation, size_t bytes) {
  emulator::set_usable_bytes(allocation, bytes);
}

}  // namespace amaxis::cuda::hw
