#pragma once

// A strict, bounded JSON reader for files that users supply, and the quoting that writers need.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace amaxis {

struct Json {
  enum class Kind : std::uint8_t { null, boolean, number, string, list, object };

  /// An object's member, or null.
  const Json* find(std::string_view member) const;

  Kind kind = Kind::null;
  std::string key{};                      ///< its name, if its parent is an object
  std::string text{};                     ///< a string's value, or another scalar's spelling
  std::optional<std::int64_t> integer{};  ///< set for 16 and for 16.0
  std::vector<Json> items{};              ///< of a list or an object, in the order written
};

struct JsonOptions {
  int max_depth = 32;
  std::int64_t max_values = 1 << 21;
  bool comments = false;
};

/// Also refuses repeated keys. The caller adds the file's name to the error.
Json parse_json(std::string_view text, const JsonOptions& options = {});

/// A short account of a value for an error, such as `"abc"`, `1.5` or `a list`.
std::string describe(const Json& value);

/// Such as `overrides[0].margin`, from `overrides[0]` and `margin`.
std::string member_path(std::string_view parent, std::string_view key);

/// `text` as a JSON string. Text that is not UTF-8 is an error.
std::string json_string(std::string_view text);

/// Untrusted text for an error: shortened, and with all but printable ASCII escaped.
std::string printable(std::string_view text, std::size_t max_length = 120);

}  // namespace amaxis
