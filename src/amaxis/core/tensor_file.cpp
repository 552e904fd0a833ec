// The parts of TensorFile that need only memory. tensor_file_io.cpp has those for disks and
// devices.

#include "amaxis/core/tensor_file.h"

#include <algorithm>

#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/json.h"
#include "amaxis/core/internal/safetensors_codec.h"

namespace amaxis {
namespace {

constexpr std::string_view kUnnamed = "tensor file";

}  // namespace

TensorFile TensorFile::parse(std::span<const std::byte> bytes) {
  const std::int64_t size = std::ssize(bytes);
  const auto read = [&](std::span<std::byte> into) {
    std::copy_n(bytes.begin(), into.size(), into.begin());
    bytes = bytes.subspan(into.size());
  };
  return with_origin(kUnnamed, [&] { return SafetensorsCodec::decode(read, size, size); });
}

std::vector<std::byte> TensorFile::serialize() const {
  std::vector<std::byte> bytes;
  const auto write = [&](std::span<const std::byte> part) {
    bytes.insert(bytes.end(), part.begin(), part.end());
  };
  with_origin(kUnnamed, [&] { SafetensorsCodec::encode(*this, write); });
  return bytes;
}

bool TensorFile::contains(const std::string& name) const {
  return tensors_.contains(name);
}

TensorView TensorFile::at(const std::string& name) const {
  const std::string_view origin = origin_.empty() ? kUnnamed : origin_;
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail("{}: it has no tensor '{}'", origin, printable(name));
  const safetensors::TensorInfo& info = found->second->info;
  if (!info.type->dtype) {
    fail("{}: tensor '{}': amaxis cannot use type {}", origin, printable(name), info.type->name);
  }
  if (info.sizes.size() > Shape::kMaxRank) {
    fail("{}: tensor '{}': expected at most {} axes, got {}", origin, printable(name),
         Shape::kMaxRank, info.sizes.size());
  }
  return {found->second->data.data(), *info.type->dtype, Device::cpu(), Shape(info.sizes)};
}

std::vector<std::string> TensorFile::names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, entry] : tensors_)
    names.push_back(name);
  return names;
}

}  // namespace amaxis
