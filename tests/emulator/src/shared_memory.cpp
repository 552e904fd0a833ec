#include "shared_memory.h"

#include <link.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "device.h"
#include "emulator/hopper_units.h"
#include "emulator/thread.h"
#include "sanitizers.h"

namespace amaxis::emulator {
namespace {

constexpr size_t kGuardBytes = 1024;
alignas(1024) unsigned char dynamic_memory[kLargestSharedBytes + kGuardBytes];

struct Region {
  void* data = nullptr;
  size_t bytes = 0;
};

// This thread's copy of the main program's thread-local variables; libraries have their own.
Region program_thread_locals() {
  Region region;
  const auto visit = [](dl_phdr_info* module, size_t, void* result) {
    for (int i = 0; i < module->dlpi_phnum; ++i) {
      if (module->dlpi_phdr[i].p_type != PT_TLS) continue;
      *static_cast<Region*>(result) = {module->dlpi_tls_data, module->dlpi_phdr[i].p_memsz};
    }
    return 1;  // the program comes first
  };
  dl_iterate_phdr(visit, &region);
  return region;
}

// Taken from malloc, so that tests which count `new` see only the library's allocations.
void* saved_thread_locals(size_t bytes) {
  static void* const saved = std::malloc(bytes);
  if (saved == nullptr) throw std::bad_alloc();
  return saved;
}

}  // namespace

void* dynamic_shared_memory() {
  return dynamic_memory;
}

uint32_t shared_address_of(const void* shared) {
  const uintptr_t address =
      reinterpret_cast<uintptr_t>(shared) - reinterpret_cast<uintptr_t>(dynamic_memory);
  if (address >= kLargestSharedBytes) {
    fault(cudaErrorIllegalAddress, "an address is not in dynamic shared memory");
  }
  return static_cast<uint32_t>(address);
}

SharedMemory::SharedMemory(size_t dynamic_bytes) : dynamic_bytes_(dynamic_bytes) {
  std::memset(dynamic_memory + dynamic_bytes_, kPoisonByte, kGuardBytes);
  forbid_access(dynamic_memory + dynamic_bytes_, sizeof(dynamic_memory) - dynamic_bytes_);
  if (has_asan() || has_tsan()) return;
  const Region region = program_thread_locals();
  if (region.data == nullptr) return;
  statics_ = region.data;
  static_bytes_ = region.bytes;
  std::memcpy(saved_thread_locals(static_bytes_), statics_, static_bytes_);
}

SharedMemory::~SharedMemory() {
  allow_access(dynamic_memory, sizeof(dynamic_memory));
  if (statics_ != nullptr) std::memcpy(statics_, saved_thread_locals(static_bytes_), static_bytes_);
}

void SharedMemory::poison() {
  std::memset(dynamic_memory, kPoisonByte, dynamic_bytes_);
  if (statics_ != nullptr) std::memset(statics_, kPoisonByte, static_bytes_);
}

bool SharedMemory::overran() const {
  if (has_asan()) return false;  // it has reported the access already
  const unsigned char* guard = dynamic_memory + dynamic_bytes_;
  return std::count(guard, guard + kGuardBytes, kPoisonByte) != kGuardBytes;
}

}  // namespace amaxis::emulator
