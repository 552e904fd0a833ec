#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>

#include "amaxis/core/export.h"
#include "amaxis/optim_hooks/health.h"
#include "amaxis/recipe/recipe.h"

namespace amaxis {

/// One step of a run. A number that is not finite is logged as null.
struct StepRecord {
  std::int64_t step = 0;  ///< higher than the one before
  double loss = 0.0;
  std::optional<double> tokens_per_second{};
  std::optional<double> gradient_norm{};
  bool skipped = false;                     ///< its gradients were not finite
  std::optional<double> validation_loss{};  ///< of the weights after this step
  std::optional<HealthReport> health{};     ///< logged under `step`
  /// False for a loop that does not know its loss. The record then needs a `gradient_norm`.
  bool has_loss = true;
};

struct TrainingLogOptions {
  /// The step of the checkpoint that the run goes on from. The file keeps its lines up to that
  /// step, so that it reads as one run. A file that holds something else than a log is refused.
  std::optional<std::int64_t> resume_after{};
};

/// Writes the JSON Lines that `amaxis report` and `amaxis advise` read. See docs/report.md.
/// Each line is flushed. A failed write throws, and the file keeps its whole lines. Move-only.
class AMAXIS_API TrainingLog {
 public:
  /// `recipe` is the one that the layers were made with. If the file has contents that the log
  /// replaces, it is first copied to `PATH.earlier-N`, with the lowest N that is free.
  TrainingLog(const std::filesystem::path& path, const Recipe& recipe,
              const TrainingLogOptions& options = {});
  /// Borrows an open stream, such as `stdout`.
  TrainingLog(std::FILE* stream, const Recipe& recipe);
  TrainingLog(TrainingLog&&) noexcept;
  TrainingLog& operator=(TrainingLog&&) noexcept;
  ~TrainingLog();

  void add_step(const StepRecord& record);
  /// The run's last line.
  void add_validation_loss(double loss);

  /// Where the file's earlier contents were copied to, or an empty path.
  const std::filesystem::path& earlier_copy() const;

 private:
  struct Impl;
  Impl& impl() const;

  std::unique_ptr<Impl> impl_;
};

}  // namespace amaxis
