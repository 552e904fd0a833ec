#include "logs/log_line.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "amaxis/core/error.h"

namespace amaxis::tools {
namespace {

using Json = nlohmann::json;

constexpr int kMaxDepth = 32;
constexpr std::size_t kMaxNameBytes = 1024;  // as for a Linear
constexpr double kMaxCount = 1e15;           // exact in a double
constexpr double kMaxNumber = 1e300;         // so that sums and spans stay finite
constexpr std::string_view kExpectedCount = "a whole number from 0 to 1e15";

// Checked before parsing, since a tree of nothing but brackets takes far more memory than its text.
void check_depth(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == '[' || letter == '{') ++depth;
    if (letter == ']' || letter == '}') --depth;
    if (depth > kMaxDepth) throw Error(fmt::format("nested deeper than {}", kMaxDepth));
  }
}

// printf and Python write what is not finite as a bare word, where JSON has only null.
std::string with_nulls(std::string_view text) {
  constexpr std::string_view kWords[] = {"Infinity", "NaN", "inf", "nan", "INF", "NAN"};
  std::string json;
  bool in_string = false;
  while (!text.empty()) {
    const auto starts_text = [&](std::string_view word) { return text.starts_with(word); };
    const auto* word = in_string ? std::end(kWords) : std::ranges::find_if(kWords, starts_text);
    if (word != std::end(kWords)) {
      if (json.ends_with('-')) json.pop_back();
      json += "null";
      text.remove_prefix(word->size());
      continue;
    }
    if (text.front() == '"') in_string = !in_string;
    const std::string_view next = text.substr(0, text.front() == '\\' ? 2 : 1);
    json += next;
    text.remove_prefix(next.size());
  }
  return json;
}

[[noreturn]] void refuse(std::string_view key, std::string_view expected, const Json& got) {
  constexpr std::size_t kLongest = 40;
  std::string text = got.dump(-1, ' ', /*ensure_ascii=*/true);
  if (text.size() > kLongest) text = text.substr(0, kLongest) + "...";
  throw Error(fmt::format("{}: expected {}, got {}", key, expected, text));
}

const Json& member(const Json& object, const char* key) {
  const auto found = object.find(key);
  if (found == object.end()) throw Error(fmt::format("{}: missing", key));
  return *found;
}

double number(const Json& object, const char* key, double least, double most = kMaxNumber) {
  const Json& value = member(object, key);
  if (value.is_null()) return NAN;
  if (!value.is_number()) refuse(key, "a number or null", value);
  const auto result = value.get<double>();
  if (result < least || result > most) refuse(key, fmt::format("{} to {}", least, most), value);
  return result;
}

bool is_count(const Json& value) {
  const double result = value.is_number() ? value.get<double>() : -1.0;
  return result >= 0 && result <= kMaxCount && result == std::floor(result);
}

std::int64_t count(const Json& object, const char* key) {
  const Json& value = member(object, key);
  if (!is_count(value)) refuse(key, kExpectedCount, value);
  return value.get<std::int64_t>();
}

std::string layer_name(const Json& entry) {
  const Json& value = member(entry, "layer");
  std::string name = value.is_string() ? value.get<std::string>() : "";
  if (name.empty() || name.size() > kMaxNameBytes) {
    refuse("layer", fmt::format("a name of 1 to {} bytes", kMaxNameBytes), value);
  }
  return name;
}

Role role_of(const Json& entry) {
  const Json& value = member(entry, "role");
  for (const Role role : kRoles) {
    if (value.is_string() && value.get_ref<const std::string&>() == to_string(role)) return role;
  }
  refuse("role", R"("input", "weight" or "grad")", value);
}

Reading read_reading(const Json& entry, std::int64_t step) {
  return {.step = step,
          .amax = number(entry, "amax", 0),
          .scale = number(entry, "scale", 0),
          .limit = number(entry, "limit", 0),
          .saturated = number(entry, "saturated", 0, 1),
          .flushed = number(entry, "flushed", 0, 1),
          .error = number(entry, "error", 0),
          .nans = count(entry, "nans"),
          .infinities = count(entry, "infinities"),
          .experts = entry.contains("experts") ? count(entry, "experts") : 0};
}

HealthEntry read_health(const Json& entry, std::int64_t step) {
  return {layer_name(entry), role_of(entry), read_reading(entry, step)};
}

LoadsEntry read_loads(const Json& entry, std::int64_t step) {
  LoadsEntry loads{layer_name(entry), {step, {}}};
  const Json& list = member(entry, "rows");
  if (!list.is_array() || list.empty()) refuse("rows", "a list with a count for each expert", list);
  std::vector<std::int64_t>& rows = loads.reading.rows;
  rows.reserve(list.size());
  for (const Json& value : list) {
    if (!is_count(value)) refuse(fmt::format("rows[{}]", rows.size()), kExpectedCount, value);
    rows.push_back(value.get<std::int64_t>());
  }
  return loads;
}

// A list of objects that a line may lack.
template <typename Entry>
std::vector<Entry> read_entries(const Json& line, const char* key, std::int64_t step,
                                Entry (*read)(const Json&, std::int64_t)) {
  const auto list = line.find(key);
  if (list == line.end()) return {};
  if (!list->is_array()) refuse(key, "a list", *list);
  std::vector<Entry> entries;
  for (const Json& entry : *list) {
    if (!entry.is_object()) refuse(fmt::format("{}[{}]", key, entries.size()), "an object", entry);
    try {
      entries.push_back(read(entry, step));
    } catch (const Error& error) {
      throw Error(fmt::format("{}[{}].{}", key, entries.size(), error.what()));
    }
  }
  return entries;
}

LoggedStep read_step(const Json& line) {
  LoggedStep step{count(line, "step"), NAN, NAN, false};
  step.has_loss = line.contains("loss") || !line.contains("gradient_norm");
  if (step.has_loss) step.loss = number(line, "loss", -kMaxNumber);
  if (line.contains("tokens_per_second")) {
    step.tokens_per_second = number(line, "tokens_per_second", 0);
  }
  if (line.contains("gradient_norm")) step.gradient_norm = number(line, "gradient_norm", 0);
  if (line.contains("validation_loss"))
    step.validation_loss = number(line, "validation_loss", -kMaxNumber);
  if (const auto skipped = line.find("skipped"); skipped != line.end()) {
    if (!skipped->is_boolean()) refuse("skipped", "true or false", *skipped);
    step.skipped = skipped->get<bool>();
  }
  return step;
}

LogLine read_object(const Json& object) {
  LogLine line;
  if (object.contains("validation_loss")) {
    line.validation_loss = number(object, "validation_loss", -kMaxNumber);
    if (!object.contains("step")) return line;
  }
  line.step = read_step(object);
  if (object.contains("recipe")) line.recipe = object["recipe"].dump();
  line.health = read_entries(object, "health", line.step->step, read_health);
  line.loads = read_entries(object, "loads", line.step->step, read_loads);
  return line;
}

}  // namespace

std::optional<LogLine> parse_log_line(std::string_view line) {
  check_depth(line);
  const std::string text = with_nulls(line);
  try {
    const Json object = Json::parse(text);
    if (!object.is_object()) refuse("not a line of a log", "a JSON object", object);
    return read_object(object);
  } catch (const Json::parse_error& error) {
    if (error.byte > text.size()) return std::nullopt;
    constexpr std::size_t kAround = 12;
    const auto near = text.substr(error.byte - std::min(error.byte, kAround), 2 * kAround);
    throw Error(fmt::format("not valid JSON in UTF-8 at byte {}, near '{}'", error.byte, near));
  } catch (const Json::out_of_range&) {
    throw Error("a number is too large");
  }
}

std::string json_quoted(const std::string& text) {
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/true);
}

}  // namespace amaxis::tools
