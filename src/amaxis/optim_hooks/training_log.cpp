#include "amaxis/optim_hooks/training_log.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <concepts>
#include <string>
#include <system_error>

#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/json.h"
#include "amaxis/optim_hooks/internal/log_history.h"

namespace amaxis {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kLargestLoggedCount = 1'000'000'000'000'000;  // the readers' limit

// The shortest text that reads back as the same value. JSON has no NaN or infinity.
std::string json_number(std::floating_point auto value) {
  return std::isfinite(value) ? fmt::format("{}", value) : "null";
}

std::string optional_member(std::string_view key, std::optional<double> value) {
  return value ? fmt::format(R"(, "{}": {})", key, json_number(*value)) : "";
}

std::string health_json(const HealthReport& report) {
  std::string list;
  for (const RoleHealth& role : report.roles) {
    list += fmt::format(
        R"({}{{"layer": {}, "role": "{}", "amax": {}, "scale": {}, "limit": {}, "saturated": {}, )"
        R"("flushed": {}, "error": {}, "nans": {}, "infinities": {}{}}})",
        list.empty() ? "" : ", ", json_string(role.layer), to_string(role.role),
        json_number(role.amax), json_number(role.scale), json_number(role.limit),
        json_number(role.saturated_share()), json_number(role.flushed_share()),
        json_number(role.error), role.nans, role.infinities,
        role.experts > 0 ? fmt::format(R"(, "experts": {})", role.experts) : "");
  }
  return "[" + list + "]";
}

std::string loads_member(const HealthReport& report) {
  std::string list;
  for (const auto& [layer, rows] : report.loads) {
    if (rows.empty() || std::ranges::min(rows) < 0 ||
        std::ranges::max(rows) > kLargestLoggedCount) {
      fail(
          "TrainingLog: health.loads: layer '{}': expected 0 to 1e15 rows for each of 1 or more "
          "experts",
          printable(layer));
    }
    list += fmt::format(R"({}{{"layer": {}, "rows": [{}]}})", list.empty() ? "" : ", ",
                        json_string(layer), fmt::join(rows, ", "));
  }
  return list.empty() ? "" : fmt::format(R"(, "loads": [{}])", list);
}

// JSON has line ends only between its values, so each can go with the indent that follows it.
std::string on_one_line(std::string_view json) {
  std::string line;
  bool in_indent = false;
  for (const char letter : json) {
    in_indent = letter == '\n' || (in_indent && letter == ' ');
    if (!in_indent) line += letter;
  }
  return line;
}

fs::path copy_aside(const fs::path& path) {
  for (int number = 1;; ++number) {
    fs::path copy = fmt::format("{}.earlier-{}", path.native(), number);
    std::error_code error;
    if (fs::exists(fs::symlink_status(copy, error))) continue;
    if (fs::copy_file(path, copy, error)) return copy;
    const std::string cause = error.message();
    if (error != std::errc::file_exists) fs::remove(copy, error);
    fail("cannot keep its earlier contents as {}: {}", copy.native(), cause);
  }
}

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

struct TrainingLog::Impl {
  [[noreturn]] void fail_to_write(int cause) const {
    fail("cannot write {}: {}", name, std::generic_category().message(cause));
  }

  void write(const std::string& text) {
    if (std::fwrite(text.data(), 1, text.size(), stream) == text.size() &&
        std::fflush(stream) == 0) {
      if (whole_bytes) *whole_bytes += text.size();
      return;
    }
    const int cause = errno;
    // If this fails too, the readers still leave out a last line that is cut off.
    [[maybe_unused]] const bool undone = whole_bytes && cut_to(*whole_bytes);
    fail_to_write(cause);
  }

  bool cut_to(std::uintmax_t bytes) const {
    return ::ftruncate(fileno(stream), static_cast<off_t>(bytes)) == 0;
  }

  void keep_history(const fs::path& path) {
    const LogHistory history = with_origin(name, [&] {
      const LogHistory found = last_step ? find_log_history(path, *last_step)
                                         : LogHistory{.loses_contents = !fs::is_empty(path)};
      if (found.loses_contents) earlier_copy = copy_aside(path);
      return found;
    });
    if (!cut_to(history.kept_bytes)) fail_to_write(errno);
    whole_bytes = history.kept_bytes;
    if (history.lacks_line_end) write("\n");
  }

  std::string name;
  std::string recipe;  // on one line
  std::FILE* stream = nullptr;
  std::unique_ptr<std::FILE, CloseFile> own_stream;
  std::optional<std::uintmax_t> whole_bytes;  // of a regular file
  std::optional<std::int64_t> last_step;
  bool has_ended = false;
  fs::path earlier_copy;
};

TrainingLog::TrainingLog(const fs::path& path, const Recipe& recipe,
                         const TrainingLogOptions& options)
    : impl_(std::make_unique<Impl>()) {
  impl_->name = path.native();
  impl_->recipe = on_one_line(recipe.to_json());
  impl_->last_step = options.resume_after;
  impl_->stream = std::fopen(path.c_str(), "ae");
  if (impl_->stream == nullptr) impl_->fail_to_write(errno);
  impl_->own_stream.reset(impl_->stream);
  std::setvbuf(impl_->stream, nullptr, _IONBF, 0);  // so that no part of a failed line comes later
  if (fs::is_regular_file(path)) impl_->keep_history(path);
}

TrainingLog::TrainingLog(std::FILE* stream, const Recipe& recipe)
    : impl_(std::make_unique<Impl>()) {
  if (stream == nullptr) fail("TrainingLog: stream: expected an open stream, got null");
  impl_->name = "the log's stream";
  impl_->recipe = on_one_line(recipe.to_json());
  impl_->stream = stream;
}

TrainingLog::TrainingLog(TrainingLog&&) noexcept = default;
TrainingLog& TrainingLog::operator=(TrainingLog&&) noexcept = default;
TrainingLog::~TrainingLog() = default;

TrainingLog::Impl& TrainingLog::impl() const {
  if (!impl_) fail("TrainingLog: it was moved from");
  return *impl_;
}

void TrainingLog::add_step(const StepRecord& record) {
  Impl& log = impl();
  if (log.has_ended) {
    fail(
        "TrainingLog: add_validation_loss has ended the log; during a run, set a step's "
        "validation_loss instead");
  }
  if (record.step < 0 || record.step > kLargestLoggedCount) {
    fail("TrainingLog: step: expected 0 to 1e15, got {}", record.step);
  }
  if (log.last_step && record.step <= *log.last_step) {
    fail("TrainingLog: step: expected one after {}, got {}", *log.last_step, record.step);
  }
  if (record.tokens_per_second.value_or(0) < 0 || record.gradient_norm.value_or(0) < 0) {
    fail("TrainingLog: tokens_per_second and gradient_norm: expected 0 or more, got {} and {}",
         record.tokens_per_second.value_or(0), record.gradient_norm.value_or(0));
  }
  if (!record.has_loss && !record.gradient_norm) {
    fail("TrainingLog: a step without a loss needs a gradient_norm");
  }
  std::string line = fmt::format(R"({{"step": {})", record.step);
  if (record.has_loss) line += optional_member("loss", record.loss);
  line += optional_member("tokens_per_second", record.tokens_per_second);
  line += optional_member("gradient_norm", record.gradient_norm);
  if (record.skipped) line += R"(, "skipped": true)";
  line += optional_member("validation_loss", record.validation_loss);
  if (record.health) {  // the recipe goes with the figures, as a resume may change it
    line += fmt::format(R"(, "recipe": {}, "health": {})", log.recipe, health_json(*record.health));
    line += loads_member(*record.health);
  }
  log.write(line + "}\n");
  log.last_step = record.step;
}

void TrainingLog::add_validation_loss(double loss) {
  impl().write(fmt::format("{{\"validation_loss\": {}}}\n", json_number(loss)));
  impl().has_ended = true;
}

const fs::path& TrainingLog::earlier_copy() const {
  return impl().earlier_copy;
}

}  // namespace amaxis
