#include "amaxis/recipe/layer_recipe.h"

#include "amaxis/core/internal/fail.h"
#include "amaxis/recipe/internal/settings_json.h"

namespace amaxis {

void validate(const LayerRecipe& recipe) {
  for (const RecipeField& field : recipe_fields()) {
    const std::int64_t value = field.access.get(recipe);
    if (field.allows(value)) continue;
    fail("recipe: {}: expected {}, got {}", member_path(field.group, field.name), field.expected(),
         value);
  }
}

std::string to_json(const LayerRecipe& recipe) {
  validate(recipe);
  return fmt::format("{{\n  {}\n}}", print_settings(settings_of(recipe), ",\n  "));
}

std::string_view to_string(Role role) {
  if (role == Role::input) return "input";
  return role == Role::weight ? "weight" : "grad";
}

}  // namespace amaxis
