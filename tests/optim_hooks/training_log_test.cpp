#include "amaxis/optim_hooks/training_log.h"

#include <gtest/gtest.h>

#include <cmath>
#include <sstream>

#include "amaxis/core/error.h"
#include "support/scratch_folder.h"

namespace amaxis::test {
namespace {

class TrainingLogFile : public testing::Test {
 protected:
  std::string read(std::string_view name = "log") const {
    std::ostringstream text;
    text << std::ifstream(folder_ / name).rdbuf();
    return text.str();
  }

  // The file after a run has gone on from step 2 for one step.
  std::string resumed(const std::string& contents) const {
    TrainingLog(folder_.write("log", contents), {}, {.resume_after = 2})
        .add_step({.step = 3, .loss = 1});
    return read();
  }

  const std::string one_ = "{\"step\": 1, \"loss\": 4}\n";
  const std::string two_ = "{\"step\": 2, \"loss\": 2}\n";
  const std::string three_ = "{\"step\": 3, \"loss\": 1}\n";
  ScratchFolder folder_;
};

TEST_F(TrainingLogFile, WritesEachFigureAndNullForWhatIsNotFinite) {
  TrainingLog log(folder_ / "log", {});
  log.add_step(
      {.step = 0, .loss = 0.1, .tokens_per_second = 8, .gradient_norm = 1.5, .validation_loss = 3});
  log.add_step({.step = 1, .loss = NAN, .gradient_norm = INFINITY, .skipped = true});
  log.add_validation_loss(-INFINITY);
  EXPECT_REFUSED(log.add_step({.step = 2}), "has ended the log");
  EXPECT_EQ(
      read(),
      R"({"step": 0, "loss": 0.1, "tokens_per_second": 8, "gradient_norm": 1.5, "validation_loss": 3}
{"step": 1, "loss": null, "gradient_norm": null, "skipped": true}
{"validation_loss": null}
)");
}

TEST_F(TrainingLogFile, AStepMayHaveANormAndNoLoss) {
  TrainingLog log(folder_ / "log", {});
  EXPECT_REFUSED(log.add_step({.step = 1, .has_loss = false}), "needs a gradient_norm");
  log.add_step({.step = 1, .gradient_norm = 2, .has_loss = false});
  const std::string line = "{\"step\": 1, \"gradient_norm\": 2}\n";
  EXPECT_EQ(read(), line);
  EXPECT_EQ(resumed(line), line + three_);
}

TEST_F(TrainingLogFile, HealthComesOnOneLineWithTheRecipe) {
  const Recipe recipe = Recipe::parse(R"({"overrides": [{"layers": "a  b", "margin": 3}]})");
  const RoleHealth role{
      .layer = "a\x1b", .amax = 2, .limit = INFINITY, .nans = 7, .nonzero = 4, .flushed = 1};
  TrainingLog(folder_ / "log", recipe).add_step({.step = 5, .health = HealthReport{5, {role}}});
  const std::string line = read();
  const std::size_t begin = line.find(R"({"scaling")");
  const std::size_t end = line.find(R"(, "health")");
  EXPECT_EQ(Recipe::parse(line.substr(begin, end - begin)).to_json(), recipe.to_json());
  EXPECT_EQ(line.substr(end),
            R"(, "health": [{"layer": "a\u001b", "role": "input", "amax": 2, "scale": 1, )"
            R"("limit": null, "saturated": 0, "flushed": 0.25, "error": 0, "nans": 7, )"
            R"("infinities": 0}]})"
            "\n");
  EXPECT_EQ(line.find('\n'), line.size() - 1);
}

TEST_F(TrainingLogFile, LoadsFollowTheHealth) {
  TrainingLog log(folder_ / "log", {});
  HealthReport report{1, {{.layer = "a.down", .experts = 2}}, {{"a", {3, 0}}, {"b", {1}}}};
  log.add_step({.step = 1, .health = report});
  for (const std::vector<std::int64_t>& rows : {std::vector<std::int64_t>{}, {1, -1}}) {
    report.loads.back().rows = rows;
    EXPECT_REFUSED(log.add_step({.step = 2, .health = report}), "health.loads", "'b'");
  }
  const std::string line = read();
  EXPECT_EQ(line.substr(line.find(R"("infinities")")),
            R"("infinities": 0, "experts": 2}], "loads": [{"layer": "a", "rows": [3, 0]}, )"
            R"({"layer": "b", "rows": [1]}]})"
            "\n");
}

TEST_F(TrainingLogFile, RefusesWhatTheReadersWould) {
  TrainingLog log(folder_ / "log", {});
  EXPECT_THROW(log.add_step({.step = -1}), Error);
  log.add_step({.step = 1, .loss = 4});
  EXPECT_THROW(log.add_step({.step = 1}), Error);
  EXPECT_THROW(log.add_step({.step = 2, .tokens_per_second = -1}), Error);
  TrainingLog moved = std::move(log);
  EXPECT_THROW(log.add_step({.step = 2}), Error);  // NOLINT(bugprone-use-after-move)
  moved.add_step({.step = 2, .loss = 2});
  EXPECT_EQ(read(), one_ + two_);
  EXPECT_THROW(TrainingLog("/dev/full", {}).add_step({}), Error);
}

TEST_F(TrainingLogFile, AResumeKeepsTheHistoryHoweverItIsSpelt) {
  for (const std::string& history :
       {"\xEF\xBB\xBF" + one_ + two_, "\n" + one_ + " \r\n" + two_, one_ + "a remark\n" + two_,
        std::string("{\"loss\":4,\"step\":1}\r\n{\"loss\":2,\"step\":2.0}\r\n"),
        one_ + "{\"step\": 2, \"loss\": -nan, \"gradient_norm\":Infinity}\n", std::string()}) {
    for (const char* ending : {"", "\n", "{\"validation_loss\":2}\n", R"({"step": 3, "lo)"}) {
      EXPECT_EQ(resumed(history + ending), history + three_);
    }
  }
  EXPECT_EQ(resumed(one_.substr(0, one_.size() - 1)), one_ + three_);
  EXPECT_EQ(folder_.entries(), 1);
}

TEST_F(TrainingLogFile, WhatIsReplacedIsKeptAsACopy) {
  const std::string longer = one_ + two_ + "{\"step\": 3, \"loss\": 9}\n";
  EXPECT_EQ(resumed(longer), one_ + two_ + three_);
  EXPECT_EQ(TrainingLog(folder_ / "log", {}).earlier_copy(), folder_ / "log.earlier-2");
  EXPECT_EQ(read("log.earlier-1"), longer);
  EXPECT_EQ(read("log.earlier-2"), one_ + two_ + three_);
  EXPECT_EQ(read(), "");
  EXPECT_TRUE(TrainingLog(folder_ / "log", {}).earlier_copy().empty());
}

TEST_F(TrainingLogFile, AResumeRefusesAnotherKindOfFile) {
  for (const char* contents :
       {"notes\n", "notes", "{\"step\": 1}\n",
        "{\"step\": 1, \"loss\": 4}\r{\"step\": 2, \"loss\": 2}\r", "{\n \"step\": 1\n}\n"}) {
    EXPECT_THROW(resumed(contents), Error);
    EXPECT_EQ(read(), contents);
  }
}

}  // namespace
}  // namespace amaxis::test
