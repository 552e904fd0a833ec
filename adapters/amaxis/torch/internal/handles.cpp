#include "amaxis/torch/internal/handles.h"

#include <ATen/ops/from_blob.h>

#include <mutex>
#include <unordered_map>

namespace amaxis::nn {
namespace {

struct HandleTable {
  // Never destroyed, as a static tensor may be freed late.
  static HandleTable& instance() {
    static auto* const table = new HandleTable;
    return *table;
  }

  std::mutex mutex;
  std::int64_t last_number = 0;
  std::unordered_map<std::int64_t, std::any> objects;
};

struct HandleMemory {
  std::int64_t element;  // a compiled graph may reuse it, once it is done with the handle
  std::int64_t number;
};

void free_handle(void* context) {
  const std::unique_ptr<HandleMemory> memory(static_cast<HandleMemory*>(context));
  HandleTable& table = HandleTable::instance();
  std::unique_lock lock(table.mutex);
  const auto entry = table.objects.extract(memory->number);
  lock.unlock();  // the object may own other handles
}

}  // namespace

at::Tensor make_handle(std::any object) {
  HandleTable& table = HandleTable::instance();
  std::unique_lock lock(table.mutex);
  const std::int64_t number = ++table.last_number;
  table.objects.emplace(number, std::move(object));
  lock.unlock();
  auto* const memory = new HandleMemory{number, number};
  return at::for_blob(&memory->element, {1})
      .context(memory, free_handle)
      .options(at::TensorOptions(at::kCPU).dtype(at::kLong))
      .make_tensor();
}

std::any object_of(const at::Tensor& handle) {
  if (!handle.defined() || handle.scalar_type() != at::kLong || handle.numel() != 1) return {};
  const auto number =
      handle.is_cpu() ? *handle.const_data_ptr<std::int64_t>() : handle.item<std::int64_t>();
  HandleTable& table = HandleTable::instance();
  const std::scoped_lock lock(table.mutex);
  const auto entry = table.objects.find(number);
  return entry != table.objects.end() ? entry->second : std::any();
}

}  // namespace amaxis::nn
