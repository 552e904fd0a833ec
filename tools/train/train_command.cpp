#include <fmt/core.h>

#include <cmath>
#include <csignal>

#include "amaxis/core/error.h"
#include "commands.h"
#include "printable.h"
#include "train/checkpoint.h"
#include "train/evaluate.h"
#include "train/generate.h"
#include "train/output_paths.h"
#include "train/progress.h"

namespace amaxis::tools {
namespace {

volatile std::sig_atomic_t received_signal = 0;

// While it lives, Ctrl-C, SIGTERM and a hang-up only ask the loop to stop after its step.
class StopRequests {
 public:
  StopRequests() {
    handle_with([](int signal) { received_signal = signal; });
  }
  StopRequests(const StopRequests&) = delete;
  StopRequests& operator=(const StopRequests&) = delete;
  ~StopRequests() { handle_with(SIG_DFL); }

 private:
  static void handle_with(void (*handler)(int)) {
    std::signal(SIGINT, handler);
    std::signal(SIGTERM, handler);
    if (std::signal(SIGHUP, handler) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // under nohup
  }
};

std::int64_t last_step_of(const TrainFlags& flags, std::int64_t steps_done) {
  const bool stops_early = flags.stop_after > 0 && flags.stop_after < flags.steps;
  const std::int64_t last_step = stops_early ? flags.stop_after : flags.steps;
  if (last_step < steps_done) {
    throw Error(fmt::format("{} is {}, but {} is already at step {}",
                            stops_early ? "--stop-after" : "--steps", last_step, flags.resume,
                            steps_done));
  }
  return last_step;
}

void train_until(std::int64_t last_step, Trainer& trainer, const TrainFlags& flags,
                 const Corpus& corpus, RunLog& log) {
  const StopRequests stop_requests;
  Progress progress(flags, log);
  // The log comes first, so that it never lacks a step that the checkpoint has.
  const auto catch_up_and_save = [&] {
    while (const auto result = trainer.next_result()) {
      progress.add(*result);
    }
    if (!flags.checkpoint.empty()) write_checkpoint(trainer, flags, corpus);
    progress.restart_clock();
  };
  while (trainer.steps_queued() < last_step && received_signal == 0) {
    if (const auto result = trainer.step()) progress.add(*result);
    const std::int64_t step = trainer.steps_queued();
    const bool due = flags.checkpoint_every > 0 && step % flags.checkpoint_every == 0;
    if (due && step < last_step) catch_up_and_save();
  }
  catch_up_and_save();
  progress.finish();
  if (!flags.checkpoint.empty()) {
    fmt::print("saved step {} to {}\n", trainer.steps_queued(), flags.checkpoint);
  }
}

void print_sample(Context& ctx, Model& model, const TrainFlags& flags, const Corpus& corpus) {
  constexpr std::size_t kPromptBytes = 16;
  const std::string text = generate(ctx, model, flags, corpus.validation().substr(0, kPromptBytes));
  fmt::print("sample:\n");
  for (std::size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find('\n', begin), text.size());
    fmt::print("  | {}\n", printable(text.substr(begin, end - begin)));
  }
}

}  // namespace

int run_train(const TrainFlags& flags) {
  const std::unique_ptr<Context> ctx = open_device(flags.device);
  validate(*ctx, flags);
  check_output_paths(flags);
  const Recipe recipe = flags.recipe.empty() ? default_recipe() : Recipe::load(flags.recipe);
  const Corpus corpus(flags.data, flags.length);
  Trainer trainer(*ctx, flags, recipe, corpus);
  if (!flags.resume.empty()) resume(trainer, flags, corpus);
  const std::int64_t last_step = last_step_of(flags, trainer.steps_queued());
  RunLog log(flags.log, trainer.steps_queued());

  for (const std::string& pattern : trainer.hooks().unmatched_overrides()) {
    fmt::print(stderr, "amaxis: warning: {}: the override for '{}' matches no layer\n",
               flags.recipe, printable(pattern));
  }
  fmt::print("model: {} parameters; recipe: {}; data: {} bytes to train on\n",
             trainer.parameters().count(), flags.recipe.empty() ? "delayed scaling" : flags.recipe,
             corpus.training().size());
  train_until(last_step, trainer, flags, corpus, log);
  if (received_signal != 0) {
    fmt::print("interrupted after step {}\n", trainer.steps_queued());
    return 128 + received_signal;
  }

  const double loss = validation_loss(*ctx, trainer.model(), flags, corpus.validation());
  log.add_validation_loss(loss);
  if (!std::isfinite(loss)) throw Error("the validation loss is not finite; try a lower --lr");
  fmt::print("validation loss: {:.4f} nats per byte\n", loss);
  if (flags.sample > 0) print_sample(*ctx, trainer.model(), flags, corpus);
  return 0;
}

}  // namespace amaxis::tools
