#include "amaxis/recipe/recipe.h"

#include <fnmatch.h>

#include <algorithm>

#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/file.h"
#include "amaxis/recipe/internal/settings_json.h"

namespace amaxis {
namespace {

using Kind = Json::Kind;

constexpr std::int64_t kMaxBytes = 1 << 20;
constexpr int kMaxDepth = 32;
constexpr std::string_view kTopLevelKeys[] = {"overrides", "description", "$schema"};
constexpr std::string_view kOverrideKeys[] = {"layers", "description"};

struct Override {
  bool matches(const std::string& layer) const {
    return ::fnmatch(pattern.c_str(), layer.c_str(), 0) == 0;
  }

  std::string pattern;
  Settings settings;
};

Json parse_text(std::string_view text) {
  if (std::ssize(text) > kMaxBytes) fail("larger than 1 MiB, the limit for a recipe");
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF") ||
      text.find('\0') != std::string_view::npos) {
    fail("expected UTF-8 text, got UTF-16, UTF-32 or binary data; save the file as UTF-8");
  }
  if (text.empty()) fail("it is empty; expected a JSON object, such as {{}}");
  Json root = parse_json(text, {.max_depth = kMaxDepth, .comments = true});
  if (root.kind != Kind::object) fail("expected a JSON object, got {}", describe(root));
  return root;
}

void check_free_text(const Json& object, std::string_view path) {
  for (const std::string_view key : {"description", "$schema"}) {
    const Json* value = object.find(key);
    if (value == nullptr || value->kind == Kind::string) continue;
    fail("{}: expected text, got {}", member_path(path, key), describe(*value));
  }
}

Override read_override(const Json& entry, std::string_view path) {
  if (entry.kind != Kind::object) {
    fail("{}: expected an object with \"layers\" and settings, got {}", path, describe(entry));
  }
  refuse_unknown_keys(entry, path, kOverrideKeys);
  check_free_text(entry, path);
  const Json* pattern = entry.find("layers");
  if (pattern == nullptr || pattern->kind != Kind::string || pattern->text.empty() ||
      pattern->text.find('\0') != std::string::npos) {
    fail("{}.layers: expected a layer name or a pattern such as \"blocks.*\", got {}", path,
         pattern == nullptr ? "nothing" : describe(*pattern));
  }
  return {pattern->text, read_settings(entry, path)};
}

std::vector<Override> read_overrides(const Json* list) {
  std::vector<Override> overrides;
  if (list == nullptr) return overrides;
  if (list->kind != Kind::list) fail("overrides: expected a list, got {}", describe(*list));
  for (const Json& entry : list->items) {
    overrides.push_back(read_override(entry, fmt::format("overrides[{}]", overrides.size())));
  }
  return overrides;
}

}  // namespace

struct Recipe::Impl {
  LayerRecipe top_level;
  std::vector<Override> overrides{};
};

Recipe::Recipe(const LayerRecipe& settings) : impl_(std::make_shared<const Impl>(Impl{settings})) {
  validate(settings);
}

Recipe Recipe::load(const std::filesystem::path& path) {
  const auto read = [&] { return read_at_most(path, kMaxBytes + 1); };
  return parse(with_origin(path.native(), read), path.native());
}

Recipe Recipe::parse(std::string_view json, std::string_view origin) {
  return with_origin(origin, [&] {
    const Json root = parse_text(json);
    refuse_unknown_keys(root, "", kTopLevelKeys);
    check_free_text(root, "");
    Recipe recipe;
    recipe.impl_ = std::make_shared<const Impl>(
        Impl{with_settings({}, read_settings(root, "")), read_overrides(root.find("overrides"))});
    return recipe;
  });
}

LayerRecipe Recipe::resolve(std::string_view layer) const {
  const std::string name(layer);
  LayerRecipe resolved = impl_->top_level;
  for (const Override& entry : impl_->overrides) {
    if (entry.matches(name)) resolved = with_settings(resolved, entry.settings);
  }
  return resolved;
}

std::vector<std::string> Recipe::unmatched_overrides(std::span<const std::string> layers) const {
  std::vector<std::string> patterns;
  for (const Override& entry : impl_->overrides) {
    const auto matches = [&](const std::string& layer) { return entry.matches(layer); };
    if (std::ranges::none_of(layers, matches)) patterns.push_back(entry.pattern);
  }
  return patterns;
}

std::string Recipe::to_json() const {
  std::string overrides;
  for (const auto& [pattern, settings] : impl_->overrides) {
    overrides += fmt::format("{}\n    {{\"layers\": {}{}{}}}", overrides.empty() ? "" : ",",
                             json_string(pattern), settings.empty() ? "" : ", ",
                             print_settings(settings, ", "));
  }
  return fmt::format("{{\n  {},\n  \"overrides\": [{}{}]\n}}",
                     print_settings(settings_of(impl_->top_level), ",\n  "), overrides,
                     overrides.empty() ? "" : "\n  ");
}

}  // namespace amaxis
