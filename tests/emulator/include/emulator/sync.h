// CUDA's barriers, shuffles, votes and atomics.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "emulator/thread.h"

namespace amaxis::emulator {

// Each lane gets the bits that lane `source` passed; all ones (NaN) if that lane is not in `mask`.
uint64_t shuffle_bits(unsigned mask, uint64_t bits, int source);
unsigned ballot(unsigned mask, bool vote);

template <class T>
T shuffle(unsigned mask, T value, int source) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = shuffle_bits(mask, bits, source);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

// Stores update(old) and returns old.
template <class T, class Update>
T atomic_update(T* address, Update update) {
  T old;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  T value = update(old);
  __atomic_store(address, &value, __ATOMIC_RELAXED);
  return old;
}

}  // namespace amaxis::emulator

inline constexpr int warpSize = amaxis::emulator::kLanes;

inline void __syncthreads(int line = __builtin_LINE()) {
  amaxis::emulator::block_barrier(false, line);
}

inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return amaxis::emulator::block_barrier(vote != 0, line);
}

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(vote, line) != 0;
}

inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(vote == 0, line) == 0;
}

inline void __syncwarp(unsigned mask = 0xFFFFFFFFu) {
  amaxis::emulator::warp_barrier(mask);
}

// Memory is sequentially consistent here, so a missing fence goes unnoticed.
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  const int first = amaxis::emulator::lane_id() & -width;
  return amaxis::emulator::shuffle(mask, value, first + (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = warpSize) {
  const int lane = amaxis::emulator::lane_id();
  const int source = lane ^ flipped;
  return amaxis::emulator::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
  const int lane = amaxis::emulator::lane_id();
  const int source = lane + static_cast<int>(distance);
  return amaxis::emulator::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
  const int lane = amaxis::emulator::lane_id();
  const int source = lane - static_cast<int>(distance);
  return amaxis::emulator::shuffle(mask, value, source >= (lane & -width) ? source : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return amaxis::emulator::ballot(mask, vote != 0);
}

inline int __any_sync(unsigned mask, int vote) {
  return __ballot_sync(mask, vote) != 0;
}

inline int __all_sync(unsigned mask, int vote) {
  return __ballot_sync(mask, vote == 0) == 0;
}

template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return amaxis::emulator::atomic_update(address, [=](T old) { return old + value; });
}

template <class T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return amaxis::emulator::atomic_update(address, [=](T) { return value; });
}

template <class T>
  requires std::is_integral_v<T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return amaxis::emulator::atomic_update(address, [=](T old) { return old < value ? value : old; });
}

template <class T>
  requires std::is_integral_v<T>
T atomicMin(T* address, std::type_identity_t<T> value) {
  return amaxis::emulator::atomic_update(address, [=](T old) { return value < old ? value : old; });
}

template <class T>
  requires std::is_integral_v<T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return amaxis::emulator::atomic_update(address, [=](T old) { return old | value; });
}

template <class T>
  requires std::is_integral_v<T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return amaxis::emulator::atomic_update(address,
                                         [=](T old) { return old == expected ? value : old; });
}

inline unsigned atomicInc(unsigned* address, unsigned last) {
  return amaxis::emulator::atomic_update(address,
                                         [=](unsigned old) { return old >= last ? 0 : old + 1; });
}
