#include "advise/overrides.h"

#include <fmt/core.h>

#include "logs/log_line.h"

namespace amaxis::tools {
namespace {

std::string glob_for(const std::string& name) {
  std::string glob;
  for (const char letter : name) {
    if (std::string_view(R"(\*?[)").find(letter) != std::string_view::npos) glob += '\\';
    glob += letter;
  }
  return glob;
}

std::string changed_formats(const Formats& before, const Formats& after) {
  std::string fields;
  for (const Role role : kRoles) {
    if (before[role] == after[role]) continue;
    if (!fields.empty()) fields += ", ";
    fields += fmt::format(R"("{}": "{}")", to_string(role), to_string(after[role]));
  }
  return fields;
}

std::string changed_fields(const LayerRecipe& before, const LayerRecipe& after) {
  std::string fields;
  if (before.scaling != after.scaling) {
    fields += fmt::format(R"(, "scaling": "{}")", to_string(after.scaling));
  }
  if (before.formats != after.formats) {
    fields += fmt::format(R"(, "formats": {{{}}})", changed_formats(before.formats, after.formats));
  }
  if (before.margin != after.margin) fields += fmt::format(R"(, "margin": {})", after.margin);
  if (before.first_step != after.first_step) fields += R"(, "first_step": "current")";
  if (before.on_bad_amax != after.on_bad_amax) fields += R"(, "on_bad_amax": "keep")";
  if (before.strategy != after.strategy) {
    fields += fmt::format(R"(, "strategy": "{}")", to_string(after.strategy));
  }
  return fields;
}

}  // namespace

std::string with_overrides(const Recipe& recipe, const std::vector<LayerOverride>& added) {
  std::string json = recipe.to_json();
  if (added.empty()) return json + '\n';

  // The overrides are the last key, so reopening their list keeps the layout of `amaxis recipe`.
  json.erase(json.find_last_not_of(" \n", json.rfind(']') - 1) + 1);
  for (const auto& [layer, settings, description] : added) {
    if (json.back() != '[') json += ',';
    json += fmt::format("\n    {{\"layers\": {}{},\n     \"description\": {}}}",
                        json_quoted(glob_for(layer)),
                        changed_fields(recipe.resolve(layer), settings), json_quoted(description));
  }
  json += "\n  ]\n}\n";
  Recipe::parse(json, "the advised recipe");
  return json;
}

}  // namespace amaxis::tools
