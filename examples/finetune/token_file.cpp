#include "token_file.h"

#include <fmt/core.h>

#include <algorithm>

#include "amaxis/core/error.h"
#include "amaxis/core/tensor_file.h"

namespace amaxis::finetune {
namespace {

TensorFile load_file(const std::string& path) {
  try {
    return TensorFile::load(path);
  } catch (const Error& error) {
    throw Error(fmt::format("--data: expected a token file from make_tokens.py: {}", error.what()));
  }
}

std::vector<std::int32_t> read_ids(const std::string& path, std::int64_t vocabulary) {
  const TensorFile file = load_file(path);
  if (!file.contains("tokens")) {
    throw Error(fmt::format("--data: {} is not a token file: it has no tensor 'tokens'", path));
  }
  const TensorView tokens = file.at("tokens");
  const bool wide = tokens.dtype() == DType::i64;
  if (tokens.rank() != 1 || (!wide && tokens.dtype() != DType::i32)) {
    throw Error(fmt::format("--data: {}: tokens: expected i32 or i64 with one axis, got {} {}",
                            path, to_string(tokens.dtype()), to_string(tokens.shape())));
  }
  std::vector<std::int32_t> ids(tokens.elements());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const std::int64_t id = wide ? tokens.data<std::int64_t>()[i] : tokens.data<std::int32_t>()[i];
    if (id < 0 || id >= vocabulary) {
      throw Error(fmt::format(
          "--data: {}: token {} has id {}, outside the model's vocabulary of {}; make the file "
          "with this model's tokenizer",
          path, i, id, vocabulary));
    }
    ids[i] = static_cast<std::int32_t>(id);
  }
  return ids;
}

}  // namespace

TokenFile::TokenFile(const Options& options, std::int64_t vocabulary)
    : ids_(read_ids(options.data, vocabulary)), eval_tokens_(options.eval_tokens) {
  // Two held-out tokens make one prediction. Training needs a window, and the token after it.
  constexpr std::int64_t kFewest = 20;
  const std::int64_t length = options.steps > 0 ? options.length : 0;
  const std::int64_t needed = std::max(length + 1 + length / 9, kFewest);
  if (std::ssize(ids_) < needed) {
    throw Error(
        fmt::format("--data: {} is too short: --length {} needs at least {} tokens with a tenth "
                    "held out, got {}",
                    options.data, options.length, needed, ids_.size()));
  }
}

std::span<const std::int32_t> TokenFile::training() const {
  return std::span(ids_).first(ids_.size() - ids_.size() / 10);
}

TensorView TokenFile::held_out() const {
  const auto rest = std::span(ids_).subspan(training().size());
  const std::int64_t count = std::min(std::ssize(rest), eval_tokens_ + 1);
  return {rest.data(), DType::i32, Device::cpu(), {count}};
}

}  // namespace amaxis::finetune
