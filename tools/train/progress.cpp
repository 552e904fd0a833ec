#include "train/progress.h"

#include <fmt/core.h>
#include <unistd.h>

namespace amaxis::tools {

Progress::Progress(std::int64_t steps, std::int64_t tokens_per_step, RunLog& log)
    : steps_(steps),
      tokens_per_step_(tokens_per_step),
      log_(log),
      on_terminal_(isatty(STDOUT_FILENO) != 0) {}

void Progress::add(const StepResult& result) {
  constexpr std::int64_t kStepsPerLine = 10;
  const Clock::time_point now = Clock::now();
  const double seconds = std::chrono::duration<double>(now - last_step_).count();
  const double tokens_per_second = static_cast<double>(tokens_per_step_) / seconds;
  last_step_ = now;
  seconds_ += seconds;
  ++steps_seen_;
  steps_skipped_ += result.skipped ? 1 : 0;

  log_.add_step(result, tokens_per_second);
  if (on_terminal_) {
    draw_bar(result, tokens_per_second);
  } else if (steps_seen_ == 1 || result.step % kStepsPerLine == 0 || result.step == steps_) {
    fmt::print("step {}/{}  loss {:.4f}  {:.0f} tokens/s\n", result.step, steps_, result.loss,
               tokens_per_second);
  }
  std::fflush(stdout);
}

void Progress::draw_bar(const StepResult& result, double tokens_per_second) const {
  constexpr std::int64_t kWidth = 20;
  const std::string done(kWidth * result.step / steps_, '#');
  const auto seconds_left =
      static_cast<std::int64_t>(seconds_ / steps_seen_ * (steps_ - result.step));
  fmt::print("\r[{:.<{}}] {}/{}  loss {:.4f}  {:.0f} tokens/s  {}:{:02} left\x1b[K", done, kWidth,
             result.step, steps_, result.loss, tokens_per_second, seconds_left / 60,
             seconds_left % 60);
}

void Progress::finish() const {
  if (on_terminal_ && steps_seen_ > 0) fmt::print("\n");
  if (steps_skipped_ > 0) {
    fmt::print("{} of {} steps were skipped: their gradients were not finite\n", steps_skipped_,
               steps_seen_);
  }
}

}  // namespace amaxis::tools
