#include "printable.h"

#include <nlohmann/json.hpp>

namespace amaxis::tools {

std::string printable(const std::string& text) {
  using nlohmann::json;
  const std::string valid =
      json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
  std::string safe;
  for (std::size_t i = 0; i < valid.size(); ++i) {
    const auto byte = static_cast<unsigned char>(valid[i]);
    const bool c1_control = byte == 0xC2 && static_cast<unsigned char>(valid[i + 1]) < 0xA0;
    if (c1_control) ++i;
    safe += c1_control || byte < 0x20 || byte == 0x7F ? "\uFFFD" : valid.substr(i, 1);
  }
  return safe;
}

}  // namespace amaxis::tools
