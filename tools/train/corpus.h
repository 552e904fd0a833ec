#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "amaxis/core/tensor_view.h"

namespace amaxis::tools {

/// The project's own docs and headers, compiled in.
std::string_view builtin_text();

/// Bytes to learn from, exactly as stored. The last tenth is held out.
class Corpus {
 public:
  /// An empty path takes the built-in text. Refuses text too short for sequences of `length`.
  Corpus(const std::string& path, std::int64_t length);

  std::string_view training() const;
  /// The first 128 KiB of the held-out text.
  std::string_view validation() const;
  /// Tells one text from another.
  std::string fingerprint() const;

  /// Fills i32 [2, sequences, length] with inputs and their next bytes. The windows depend only on
  /// the seed and on `first_sequence`, the number drawn before, so that number is the data
  /// position.
  void sample(std::uint64_t seed, std::int64_t first_sequence, const TensorView& batch) const;

 private:
  std::string text_;
};

}  // namespace amaxis::tools
