#include "amaxis/optim_hooks/internal/log_history.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <string>
#include <system_error>

#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/json.h"

namespace amaxis {
namespace {

struct HistoryLine {
  std::optional<std::int64_t> step{};
  bool disposable = false;  // blank, the closing validation loss, or cut off by a kill
};

// The start of one line as the log writes it, and not several lines that have been run together.
bool is_a_cut_line(std::string_view text) {
  if (text.find(R"("step")", 2) != std::string_view::npos) return false;
  const auto starts_as = [&](std::string_view start) {
    return text.starts_with(start) || start.starts_with(text);
  };
  return starts_as(R"({"step":)") || starts_as(R"({"validation_loss":)");
}

// printf and Python write what is not finite as a bare word, which JSON lacks.
std::string as_strict_json(std::string_view text) {
  std::string json(text);
  for (const std::string_view word : {"Infinity", "NaN", "inf", "nan", "INF", "NAN"}) {
    for (auto at = json.find(word, 1); at != std::string::npos; at = json.find(word, at + 1)) {
      if (std::string_view(": -").find(json[at - 1]) == std::string_view::npos) continue;
      std::fill_n(&json[at], word.size(), ' ');
      json[at] = '0';
    }
  }
  return json;
}

HistoryLine read_history_line(std::string_view text, bool has_line_end) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (text.find_first_not_of(" \t\r") == std::string_view::npos) return {.disposable = true};
  try {
    const Json line = parse_json(as_strict_json(text));
    if (line.kind != Json::Kind::object) return {};
    const Json* step = line.find("step");
    const bool has_figure = line.find("loss") != nullptr || line.find("gradient_norm") != nullptr;
    if (step != nullptr && has_figure) return {.step = step->integer};
    return {.disposable = line.items.size() == 1 && line.find("validation_loss") != nullptr};
  } catch (const Error&) {
    return {.disposable = !has_line_end && is_a_cut_line(text)};
  }
}

}  // namespace

LogHistory find_log_history(const std::filesystem::path& path, std::int64_t last_step) {
  std::ifstream file(path, std::ios::binary);
  LogHistory history;
  std::uintmax_t bytes = 0;
  for (std::string text; std::getline(file, text);) {
    const bool has_line_end = !file.eof();
    bytes += text.size() + (has_line_end ? 1 : 0);
    const HistoryLine line = read_history_line(text, has_line_end);
    if (line.step && *line.step <= last_step) {
      history = {.kept_bytes = bytes, .lacks_line_end = !has_line_end};
    } else if (!line.disposable) {
      history.loses_contents = true;
      if (line.step) return history;
    }
  }
  if (!file.eof()) fail("cannot read it: {}", std::generic_category().message(errno));
  if (history.kept_bytes == 0 && history.loses_contents) {
    fail(
        "it is not a training log: expected UTF-8 lines that each hold a JSON object with \"step\" "
        "and \"loss\"; name another file");
  }
  return history;
}

}  // namespace amaxis
