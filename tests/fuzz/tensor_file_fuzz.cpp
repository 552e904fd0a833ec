// libFuzzer target for the safetensors reader. Run it with scripts/fuzz.sh.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "amaxis/core/error.h"
#include "amaxis/core/tensor_file.h"

namespace {

using amaxis::TensorFile;

// Reads every byte of the view, so that ASan sees one that is too long.
void touch(const TensorFile& file, const std::string& name) {
  try {
    const amaxis::TensorView view = file.at(name);
    const auto* data = view.data<const std::uint8_t>();
    [[maybe_unused]] volatile const auto sum = std::accumulate(data, data + view.bytes(), 0U);
  } catch (const amaxis::Error&) {
    return;  // a type or rank that views lack
  }
}

// Input is either refused with an Error, or is written back to a file with the same contents.
void check(std::span<const std::byte> bytes) {
  TensorFile file;
  try {
    file = TensorFile::parse(bytes);
  } catch (const amaxis::Error&) {
    return;
  }
  for (const std::string& name : file.names())
    touch(file, name);
  const std::vector<std::byte> written = file.serialize();
  const TensorFile again = TensorFile::parse(written);
  if (again.names() != file.names() || again.metadata() != file.metadata()) std::abort();
  if (again.serialize() != written) std::abort();
}

// Mutations rarely keep the length field right. So input that starts with a brace is taken as a
// header, a line break and data, and gets its length field here.
std::vector<std::byte> with_length(std::span<const std::byte> text) {
  std::uint64_t length = 0;
  while (length < text.size() && text[length] != std::byte{'\n'})
    ++length;
  std::vector<std::byte> bytes(sizeof length);
  std::memcpy(bytes.data(), &length, sizeof length);
  bytes.insert(bytes.end(), text.begin(), text.begin() + length);
  if (length < text.size()) bytes.insert(bytes.end(), text.begin() + length + 1, text.end());
  return bytes;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span(data, size));
  check(bytes);
  if (size > 0 && data[0] == '{') check(with_length(bytes));
  return 0;
}
