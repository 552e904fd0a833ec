#include <algorithm>
#include <set>

#include "export/source.h"
#include "model_folder/fields.h"
#include "model_folder/file_names.h"
#include "model_folder/small_file.h"

namespace amaxis::tools {
namespace {

namespace fs = std::filesystem;

// The one subfolder that belongs to the tokenizer.
constexpr const char* kTemplatesFolder = "additional_chat_templates";

// Weights in any format, their indexes, and a trainer's state. A loader might prefer them to ours.
constexpr std::string_view kWeightEndings[] = {".safetensors", ".index.json", ".bin",  ".pt",
                                               ".pth",         ".ckpt",       ".gguf", ".onnx",
                                               ".onnx_data",   ".msgpack",    ".h5"};

bool holds_weights(const std::string& name) {
  return std::ranges::any_of(kWeightEndings, [&](auto ending) { return name.ends_with(ending); });
}

bool can_be_carried(const fs::path& file) {
  return fs::is_regular_file(file) && !holds_weights(file.filename()) &&
         fs::file_size(file) <= kMaxSmallFileBytes;
}

void gather_companions(const fs::path& folder, const fs::path& subfolder,
                       const std::set<fs::path>& read_already, ExportSource& source) {
  for (const fs::path& entry : fs::directory_iterator(folder / subfolder)) {
    const std::string name = subfolder / entry.filename();
    if (entry.filename().native().starts_with('.') || read_already.contains(name)) continue;
    // A tokenizer's file that cannot be read is an error, and not a thing to leave out.
    const bool is_needed = std::ranges::count(kCompanionNames, name) > 0;
    if (name == kTemplatesFolder && fs::is_directory(entry)) {
      gather_companions(folder, name, read_already, source);
    } else if (is_needed || can_be_carried(entry)) {
      source.companions[name] = read_small_file(entry);
    } else {
      source.left_out.push_back(name);
    }
  }
}

}  // namespace

ExportSource read_model_folder(const fs::path& folder) {
  Fields config(folder / kConfigName);
  config.text("model_type");
  if (!config.at(kQuantizationKey).is_null()) {
    config.unsupported(kQuantizationKey, "the model is quantized already");
  }

  ExportSource source;
  source.config = read_small_file(folder / kConfigName);
  source.tensors = load_shards(folder);
  std::set<fs::path> read_already = {kConfigName, kIndexName};
  for (const auto& [name, file] : source.tensors) {
    read_already.insert(fs::path(file->origin()).filename());
  }
  // A module's own state, such as the Python package's scaling state, would stop a server's loader.
  std::erase_if(source.tensors,
                [](const auto& entry) { return entry.first.ends_with("._extra_state"); });
  gather_companions(folder, {}, read_already, source);
  std::ranges::sort(source.left_out);
  return source;
}

}  // namespace amaxis::tools
