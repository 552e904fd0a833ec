#include "train/corpus.h"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "amaxis/core/error.h"

namespace amaxis::tools {
namespace {

constexpr std::uintmax_t kMaxBytes = std::uintmax_t{2} << 30;
constexpr std::size_t kMaxValidationBytes = 128 << 10;

std::string read_text(const std::string& path) {
  const auto refuse = [&](std::string_view cause) {
    return Error(fmt::format("--data: {}: {}", path, cause));
  };
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);
  if (error == std::errc::not_supported) throw refuse("expected a regular file");
  if (error) throw refuse(error.message());
  if (size > kMaxBytes)
    throw refuse(fmt::format("too large: {} bytes, past the 2 GiB limit", size));

  std::string text(size, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(text.data(), std::ssize(text))) throw refuse(std::strerror(errno));
  return text;
}

// SplitMix64's output function.
std::uint64_t scramble(std::uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

}  // namespace

Corpus::Corpus(const std::string& path, std::int64_t length)
    : text_(path.empty() ? std::string(builtin_text()) : read_text(path)) {
  if (std::ssize(training()) <= length || validation().size() < 2) {
    throw Error(
        fmt::format("--data: {} is too short: --length {} needs at least {} bytes with a tenth "
                    "held out, got {}",
                    path.empty() ? "the built-in text" : path, length,
                    std::max<std::int64_t>(length + 1 + length / 9, 20), text_.size()));
  }
}

std::string_view Corpus::training() const {
  return std::string_view(text_).substr(0, text_.size() - text_.size() / 10);
}

std::string_view Corpus::validation() const {
  return std::string_view(text_).substr(training().size(), kMaxValidationBytes);
}

std::string Corpus::fingerprint() const {
  return fmt::format("{} bytes, hash {:016x}", text_.size(), std::hash<std::string>{}(text_));
}

void Corpus::sample(std::uint64_t seed, std::int64_t first_sequence,
                    const TensorView& batch) const {
  const std::int64_t length = batch.size(2);
  const std::size_t windows = training().size() - length;
  auto* inputs = batch.data<std::int32_t>();
  auto* targets = inputs + batch.stride(0);
  for (std::int64_t sequence = 0; sequence < batch.size(1); ++sequence) {
    const std::size_t start = scramble(scramble(seed) + first_sequence + sequence) % windows;
    const auto* window = reinterpret_cast<const std::uint8_t*>(&text_[start]);
    std::copy_n(window, length, inputs + sequence * length);
    std::copy_n(window + 1, length, targets + sequence * length);
  }
}

}  // namespace amaxis::tools
