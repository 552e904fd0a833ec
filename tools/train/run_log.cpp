#include "train/run_log.h"

#include <fmt/core.h>

#include <cerrno>
#include <cinttypes>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "amaxis/core/error.h"

namespace amaxis::tools {
namespace {

// The shortest text that reads back as the same value. JSON has no NaN.
std::string json_number(std::floating_point auto value) {
  return std::isfinite(value) ? fmt::format("{}", value) : "null";
}

std::string health_json(const HealthReport& report) {
  std::string list;
  for (const RoleHealth& role : report.roles) {
    list += fmt::format(
        R"({}{{"layer": {}, "role": "{}", "amax": {}, "scale": {}, "limit": {}, "saturated": {}, )"
        R"("flushed": {}, "error": {}, "nans": {}, "infinities": {}}})",
        list.empty() ? "" : ", ", nlohmann::json(role.layer).dump(), to_string(role.role),
        json_number(role.amax), json_number(role.scale), json_number(role.limit),
        json_number(role.saturated_share()), json_number(role.flushed_share()),
        json_number(role.error), role.nans, role.infinities);
  }
  return "[" + list + "]";
}

// The length of the whole lines at the start that are steps up to `last_step`.
std::uintmax_t bytes_up_to(const std::string& path, std::int64_t last_step) {
  std::ifstream file(path, std::ios::binary);
  std::uintmax_t bytes = 0;
  std::int64_t step = 0;
  for (std::string line; std::getline(file, line) && !file.eof(); bytes += line.size() + 1) {
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): 18 digits always fit
    const bool is_step = std::sscanf(line.c_str(), R"({"step": %18)" SCNd64, &step) == 1;
    if (!is_step || step > last_step) break;
  }
  return bytes;
}

bool is_a_standard_stream(const std::string& path) {
  std::error_code closed;
  return std::filesystem::equivalent(path, "/dev/stdout", closed) ||
         std::filesystem::equivalent(path, "/dev/stderr", closed);
}

Error write_error(const std::string& path) {
  return Error(fmt::format("--log: cannot write {}: {}", path, std::strerror(errno)));
}

}  // namespace

RunLog::RunLog(std::string path, std::int64_t steps_done, const Recipe& recipe)
    : path_(path == "-" ? "/dev/stdout" : std::move(path)),
      recipe_(nlohmann::ordered_json::parse(recipe.to_json()).dump()) {
  if (path_.empty()) return;
  file_.open(path_, std::ios::app);
  if (!file_) throw write_error(path_);
  if (std::filesystem::is_regular_file(path_) && !is_a_standard_stream(path_)) {
    std::filesystem::resize_file(path_, steps_done > 0 ? bytes_up_to(path_, steps_done) : 0);
  }
}

void RunLog::add_step(const StepResult& result, double tokens_per_second) {
  std::string extras = result.skipped ? R"(, "skipped": true)" : "";
  // The recipe goes with the figures, as a resume may change it.
  if (result.health)
    extras += fmt::format(R"(, "recipe": {}, "health": {})", recipe_, health_json(*result.health));
  add_line(fmt::format(R"({{"step": {}, "loss": {}, "tokens_per_second": {}{}}})", result.step,
                       json_number(double{result.loss}), json_number(tokens_per_second), extras));
}

void RunLog::add_validation_loss(double loss) {
  add_line(fmt::format(R"({{"validation_loss": {}}})", json_number(loss)));
}

void RunLog::add_line(const std::string& line) {
  if (!path_.empty() && !(file_ << line << '\n' << std::flush)) throw write_error(path_);
}

}  // namespace amaxis::tools
