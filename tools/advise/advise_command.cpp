#include <algorithm>

#include "advise/cure.h"
#include "advise/overrides.h"
#include "advise/run_verdict.h"
#include "amaxis/core/error.h"
#include "commands.h"
#include "logs/figures.h"
#include "logs/output_file.h"
#include "printable.h"

namespace amaxis::tools {
namespace {

struct Advice {
  std::vector<LayerOverride> overrides;
  std::int64_t non_finite_layers = 0;
  TroubleCount trouble;
  std::string findings;  // for a terminal
  std::string findings_with_cures;
};

void check_has_health(const Log& log) {
  if (log.health_steps.empty() || log.health_steps.back() < log.recipe_since) {
    throw Error(
        fmt::format("{}: it holds no health figures; train with --health-every N, and for "
                    "at least N steps",
                    log.name));
  }
  if (!log.recipe) throw Error(fmt::format("{}: its health figures have no recipe", log.name));
}

// Only a log with health figures says which recipe it had.
Log read_baseline(const std::string& path) {
  Log log = read_log(path);
  for (const LoggedLayer& layer : log.layers) {
    if (!log.recipe || log.recipe->resolve(layer.name).scaling == Scaling::none) continue;
    throw Error(fmt::format("--baseline: expected a run without FP8, but {} has {} in FP8",
                            log.name, layer.name));
  }
  return log;
}

void add_layer(const Log& log, const LoggedLayer& layer, Advice& advice) {
  const LayerRecipe settings = log.recipe->resolve(layer.name);
  const Diagnosis diagnosis = diagnose(layer, settings, log.recipe_since);
  advice.trouble.add(diagnosis, settings);
  if (diagnosis.evidence.empty() && diagnosis.non_finite.empty()) return;

  std::string finding =
      fmt::format("\n{} ({})\n", printable(layer.name), to_string(settings.scaling));
  for (const std::string& phrase : diagnosis.non_finite)
    finding += fmt::format("  {}\n", phrase);
  if (!diagnosis.non_finite.empty()) ++advice.non_finite_layers;
  std::string description;
  for (const std::string& phrase : diagnosis.evidence) {
    finding += fmt::format("  {}\n", phrase);
    description += fmt::format("The {}. ", phrase);
  }
  advice.findings += finding;
  advice.findings_with_cures += finding;
  if (diagnosis.evidence.empty()) return;

  const Cure cure = choose_cure(diagnosis, settings);
  advice.findings_with_cures += fmt::format("  cure: {}\n", cure.reason);
  description += fmt::format("Cure: {}.", cure.reason);
  advice.overrides.push_back({layer.name, cure.settings, description});
}

std::string heading(const Log& log) {
  const auto first = std::ranges::lower_bound(log.health_steps, log.recipe_since);
  const bool changed = first != log.health_steps.begin();
  return fmt::format("{}: health at {}, from {} to {}{}\n", log.name,
                     counted(log.health_steps.end() - first, "step"), *first,
                     log.health_steps.back(), changed ? "; earlier ones had another recipe" : "");
}

// These can fall between the readings, where no layer shows them.
std::int64_t count_bad_steps(const Log& log) {
  const bool changed = log.recipe_since > log.health_steps.front();
  return std::ranges::count_if(log.steps, [&](const LoggedStep& step) {
    return step.is_not_finite() && (!changed || step.step >= log.recipe_since);
  });
}

std::string verdict(const Log& log, const Advice& advice, const RunVerdict& run) {
  std::string text;
  const std::int64_t bad_steps = count_bad_steps(log);
  if (bad_steps > 0) {
    text += fmt::format("The loss or the gradients were not finite in {}.\n",
                        counted(bad_steps, "step"));
  }
  if (advice.non_finite_layers > 0) {
    text += fmt::format(
        "No recipe cures the non-finite values in {}: check the data and the "
        "learning rate.\n",
        counted(advice.non_finite_layers, "layer"));
  }
  text += run.text;
  if (run.withholds_cures) return text + "The recipe is unchanged.\n";
  if (!advice.overrides.empty()) {
    return text + fmt::format("Added {} to the logged recipe.\n",
                              counted(std::ssize(advice.overrides), "override"));
  }
  if (text.empty()) text = "The run is healthy. ";
  return text + "No layer clips or underflows enough to matter, so the recipe is unchanged.\n";
}

}  // namespace

int run_advise(const AdviseFlags& flags) {
  const OutputFile output(flags.output, std::array{flags.log, flags.baseline});
  const Log log = read_log(flags.log);
  check_has_health(log);
  std::optional<Log> baseline;
  if (!flags.baseline.empty()) baseline = read_baseline(flags.baseline);

  Advice advice;
  for (const LoggedLayer& layer : log.layers)
    add_layer(log, layer, advice);
  const RunVerdict run = judge_run(log, baseline, !advice.overrides.empty(), advice.trouble);
  if (run.withholds_cures) advice.overrides.clear();
  output.write(with_overrides(*log.recipe, advice.overrides));
  std::fflush(stdout);  // so that a terminal ends with the verdict

  fmt::print(output.is_standard_output() ? stderr : stdout, "{}{}\n{}", heading(log),
             run.withholds_cures ? advice.findings : advice.findings_with_cures,
             verdict(log, advice, run));
  return 0;
}

}  // namespace amaxis::tools
