#include "amaxis/core/internal/safetensors_codec.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <new>

#include "amaxis/core/internal/fail.h"

namespace amaxis {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr char kChecksumKey[] = "amaxis.checksum";
constexpr std::int64_t kLengthBytes = sizeof(std::uint64_t);

// Each field goes in after its length, so that bytes cannot move between fields unnoticed.
class FieldHash {
 public:
  FieldHash() {
    if (!state_) throw std::bad_alloc();
    XXH3_64bits_reset(state_.get());
  }

  template <typename Range>
  void add(const Range& field) {
    const std::uint64_t bytes = field.size() * sizeof(*field.data());
    XXH3_64bits_update(state_.get(), &bytes, sizeof bytes);
    if (bytes > 0) XXH3_64bits_update(state_.get(), field.data(), bytes);
  }

  std::string text() const { return fmt::format("xxh3:{:016x}", XXH3_64bits_digest(state_.get())); }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(),
                                                                  XXH3_freeState};
};

std::string read_header_text(const SafetensorsCodec::Read& read, std::int64_t size) {
  if (size < kLengthBytes) fail("truncated, or not a safetensors file: it has only {} bytes", size);
  std::uint64_t length = 0;
  read(std::as_writable_bytes(std::span(&length, 1)));
  if (length > safetensors::kMaxHeaderBytes) {
    fail("damaged, or not a safetensors file: expected a header of at most {} bytes, got {}",
         safetensors::kMaxHeaderBytes, length);
  }
  if (static_cast<std::int64_t>(length) > size - kLengthBytes) {
    fail("truncated: expected a header of {} bytes, got {}", length, size - kLengthBytes);
  }
  std::string text(length, '\0');
  read(std::as_writable_bytes(std::span(text)));
  return text;
}

}  // namespace

TensorFile SafetensorsCodec::decode(const Read& read, std::int64_t size, std::int64_t max_bytes) {
  const std::string text = read_header_text(read, size);
  const std::int64_t data_bytes = size - kLengthBytes - std::ssize(text);
  safetensors::Header header = safetensors::parse_header(text, data_bytes);
  if (data_bytes > max_bytes) {
    fail("too large for memory: its tensors take {} bytes, and {} are available", data_bytes,
         max_bytes);
  }

  TensorFile file;
  file.metadata_ = std::move(header.metadata);
  for (const safetensors::TensorInfo& info : header.tensors) {
    TensorFile::Entry entry{info, std::vector<std::byte>(info.bytes)};
    read(entry.data);
    file.tensors_[info.name] = std::make_shared<const TensorFile::Entry>(std::move(entry));
  }
  const auto stored = file.metadata_.extract(kChecksumKey);
  if (stored && stored.mapped() != checksum(file, "", kChecksumKey)) {
    fail("damaged or altered since it was saved: the contents do not match the checksum");
  }
  return file;
}

void SafetensorsCodec::encode(const TensorFile& file, const Write& write) {
  safetensors::Header header{file.metadata_, {}};
  header.metadata[kChecksumKey] = checksum(file, "", kChecksumKey);
  for (const auto& [name, entry] : file.tensors_)
    header.tensors.push_back(entry->info);
  // Widest first, so that every tensor is aligned for readers that map the file.
  std::ranges::sort(header.tensors, [](const auto& a, const auto& b) {
    return a.type->bits != b.type->bits ? a.type->bits > b.type->bits : a.name < b.name;
  });

  const std::string text = safetensors::print_header(header);
  const std::uint64_t length = text.size();
  write(std::as_bytes(std::span(&length, 1)));
  write(std::as_bytes(std::span(text)));
  for (const auto& info : header.tensors)
    write(file.tensors_.at(info.name)->data);
}

std::string SafetensorsCodec::checksum(const TensorFile& file, std::string_view prefix,
                                       std::string_view own_key) {
  using namespace std::string_view_literals;
  FieldHash hash;
  for (const auto& [key, value] : file.metadata_) {
    if (!key.starts_with(prefix) || key == own_key) continue;
    hash.add("metadata"sv);
    hash.add(key);
    hash.add(value);
  }
  for (const auto& [name, entry] : file.tensors_) {
    if (!name.starts_with(prefix)) continue;
    hash.add("tensor"sv);
    hash.add(name);
    hash.add(entry->info.type->name);
    hash.add(entry->info.sizes);
    hash.add(entry->data);
  }
  return hash.text();
}

}  // namespace amaxis
