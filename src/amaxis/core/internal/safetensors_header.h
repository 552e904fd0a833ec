#pragma once

// The JSON header of a safetensors file.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "amaxis/core/dtype.h"

namespace amaxis::safetensors {

constexpr std::string_view kMetadataKey = "__metadata__";
constexpr std::int64_t kMaxHeaderBytes = 32 << 20;  // about 200,000 tensors

struct ElementType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype{};
};

const ElementType& element_type(DType dtype);

struct TensorInfo {
  std::string name;
  const ElementType* type;
  std::vector<std::int64_t> sizes;
  std::int64_t bytes;
};

struct Header {
  std::map<std::string, std::string> metadata;
  std::vector<TensorInfo> tensors;  ///< in the order of their data, which has no gaps
};

/// The tensors must cover exactly the `data_bytes` that follow the header.
Header parse_header(std::string_view json, std::int64_t data_bytes);

/// Padded to a multiple of 8 bytes.
std::string print_header(const Header& header);

}  // namespace amaxis::safetensors
