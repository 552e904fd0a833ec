#pragma once

#include <string>

namespace amaxis::tools {

/// Text from a file or a model as valid UTF-8 that cannot drive a terminal: control characters and
/// malformed bytes become U+FFFD.
std::string printable(const std::string& text);

}  // namespace amaxis::tools
