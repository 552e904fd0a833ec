#include "output_folder.h"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "amaxis/core/error.h"
#include "config.h"
#include "logs/output_file.h"
#include "shards.h"
#include "small_file.h"

namespace amaxis::finetune {
namespace {

namespace fs = std::filesystem;

// What transformers reads beside the weights.
constexpr std::string_view kCompanions[] = {kConfigName,
                                            "generation_config.json",
                                            "tokenizer.json",
                                            "tokenizer_config.json",
                                            "tokenizer.model",
                                            "tekken.json",
                                            "special_tokens_map.json",
                                            "added_tokens.json",
                                            "vocab.json",
                                            "merges.txt",
                                            "chat_template.jinja",
                                            "chat_template.json"};

bool is_companion(const std::string& name) {
  return std::ranges::count(kCompanions, name) > 0;
}

bool is_model_file(const std::string& name) {
  const bool is_shard = name.starts_with("model-") && name.ends_with(".safetensors");
  return is_companion(name) || is_shard || name == kWeightsName || name == kIndexName;
}

bool is_same(const fs::path& path, const fs::path& other) {
  std::error_code missing;
  return fs::equivalent(path, other, missing);
}

// Through any link, too.
bool is_input(const fs::path& path, const Options& options) {
  for (const fs::path& file : fs::directory_iterator(options.model)) {
    // An index may give its shards any names.
    const bool is_read = is_model_file(file.filename()) || file.extension() == ".safetensors";
    if (is_read && is_same(path, file)) return true;
  }
  return is_same(path, options.data) || is_same(path, options.recipe);
}

// A hidden folder that goes away with whatever it still holds.
class Staging {
 public:
  explicit Staging(const fs::path& parent)
      : path_(parent / fmt::format(".amaxis-{:08x}.tmp", std::random_device()())) {
    std::error_code error;
    fs::create_directories(path_, error);
    if (!error) return;
    throw Error(fmt::format("--output: cannot write {}: {}", parent.string(), error.message()));
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

}  // namespace

OutputFolder::OutputFolder(const Options& options) : folder_(options.output) {
  if (is_same(folder_, options.model)) {
    throw Error(fmt::format("--output: {} is also the --model folder", options.output));
  }
  for (const std::string_view name : kCompanions) {
    const fs::path source = fs::path(options.model) / name;
    if (fs::exists(source)) companions_.emplace(name, read_small_file(source));
  }
  if (options.save_fp32) companions_[kConfigName] = fp32_config_text(options.model);

  const Staging trial(folder_);
  for (const fs::path& file : fs::directory_iterator(folder_)) {
    if (is_model_file(file.filename())) check_replaceable(file, options);
  }
}

void OutputFolder::check_replaceable(const fs::path& file, const Options& options) const {
  const auto refuse = [&](std::string_view cause) {
    return Error(fmt::format("--output: {} {}", file.string(), cause));
  };
  if (is_input(file, options)) throw refuse("is also an input");
  if (fs::is_directory(file)) throw refuse("is a folder");
  if (file.filename() != kWeightsName && !companions_.contains(file.filename())) {
    throw refuse("belongs to another model; remove it, or choose another folder");
  }
}

void OutputFolder::save(const TensorFile& weights) const {
  const Staging staging(folder_);
  weights.save(staging.path() / kWeightsName);
  for (const auto& [name, bytes] : companions_) {
    tools::OutputFile(staging.path() / name, {}).write(bytes);
  }
  for (const auto& [name, bytes] : companions_) {
    fs::rename(staging.path() / name, folder_ / name);
  }
  fs::rename(staging.path() / kWeightsName, folder_ / kWeightsName);
}

void check_log_path(const Options& options) {
  if (options.log.empty()) return;
  if (is_input(options.log, options)) {
    throw Error(fmt::format("--log: {} is also an input", options.log));
  }
  std::error_code not_a_file;  // such as a pipe
  const fs::path log = fs::weakly_canonical(fs::absolute(options.log), not_a_file);
  const fs::path folder = log.parent_path();
  const bool beside_a_model = is_same(folder, options.model) || is_same(folder, options.output);
  if (beside_a_model && is_model_file(log.filename())) {
    throw Error(fmt::format("--log: {} is the name of a model's file", options.log));
  }
}

}  // namespace amaxis::finetune
