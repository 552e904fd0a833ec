#include "amaxis/torch/internal/stream_order.h"

#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "amaxis/core/graph.h"

namespace amaxis::nn {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// When each stream last began a call, on a clock that counts calls.
class StreamUses {
 public:
  // Never destroyed, as a static module may free its memory late.
  static StreamUses& instance() {
    static auto* const uses = new StreamUses;
    return *uses;
  }

  std::uint64_t now() {
    const std::scoped_lock lock(mutex_);
    return clock_;
  }

  void note(const c10::Stream& stream) {
    const std::scoped_lock lock(mutex_);
    last_use_[stream] = ++clock_;
  }

  template <typename Visit>
  void for_each_since(std::uint64_t time, Visit visit) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [stream, last_use] : last_use_) {
      if (last_use > time) visit(stream);
    }
  }

 private:
  std::mutex mutex_;
  std::uint64_t clock_ = 0;
  std::unordered_map<c10::Stream, std::uint64_t> last_use_;
};

class StreamAllocator final : public Allocator {
 public:
  explicit StreamAllocator(c10::Device device) : device_(device), own_(current_stream(device)) {}

  void* allocate(std::size_t bytes) override {
    const c10::DeviceGuard guard(device_);
    Block block{c10::GetAllocator(device_.type())->allocate(bytes), StreamUses::instance().now()};
    void* const data = block.memory.get();
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(data, std::move(block));
    return data;
  }

  // Any stream that began a call in the block's lifetime may have been given the block.
  void deallocate(void* data, std::size_t /*bytes*/) noexcept override {
    const std::scoped_lock lock(mutex_);
    const auto entry = blocks_.extract(data);
    if (!entry) return;
    const Block& block = entry.mapped();
    StreamUses::instance().for_each_since(block.birth, [&](const c10::Stream& stream) {
      if (stream == own_ || stream.device() != own_.device()) return;
      c10::impl::VirtualGuardImpl(device_.type()).recordDataPtrOnStream(block.memory, stream);
    });
  }

 private:
  struct Block {
    c10::DataPtr memory;
    std::uint64_t birth;
  };

  c10::Device device_;
  c10::Stream own_;
  std::mutex mutex_;  // autograd frees on its own threads
  std::unordered_map<void*, Block> blocks_;
};

// A template, because the streams of torch 2.11 cannot tell.
template <typename Stream>
bool is_being_captured(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    return stream.device().is_cuda() && is_stream_captured(stream.native_handle());
  }
}

void wait_for(const c10::Stream& earlier, const c10::Stream& later) {
  // CUDA allows no wait into or out of a capture. The loop orders those itself.
  if (is_being_captured(earlier) != is_being_captured(later)) return;
  // A module that moves takes its state along through the host.
  if (earlier.device() != later.device()) return earlier.synchronize();
  c10::Event queued(earlier.device_type());
  queued.record(earlier);
  queued.block(later);
}

}  // namespace

void take_over(std::optional<c10::Stream>& last, c10::Device device) {
  const c10::Stream current = current_stream(device);
  if (last && *last != current) wait_for(*last, current);
  last = current;
}

c10::Stream use_current_stream(c10::Device device) {
  const c10::Stream stream = current_stream(device);
  StreamUses::instance().note(stream);
  return stream;
}

std::shared_ptr<Allocator> make_stream_allocator(c10::Device device) {
  return std::make_shared<StreamAllocator>(device);
}

}  // namespace amaxis::nn
