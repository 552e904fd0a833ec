#include "train/corpus.h"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "amaxis/core/error.h"
#include "train/sampling.h"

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
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(text_.data());
  sample_windows(std::span(bytes, training().size()), seed, first_sequence, batch);
}

}  // namespace amaxis::tools
