#pragma once

// The one table of a layer's settings, which drives parsing, printing and validation.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "amaxis/recipe/layer_recipe.h"

namespace amaxis {

struct Keyword {
  std::string_view name;
  std::int64_t value;
};

/// Every setting is read and written as an integer, whatever its C++ type.
struct RecipeField {
  enum class Kind : std::uint8_t { keyword, integer, boolean };
  struct Access {
    std::int64_t (*get)(const LayerRecipe&);
    void (*set)(LayerRecipe&, std::int64_t);
  };

  bool allows(std::int64_t value) const;
  /// Such as `one of "keep", "reset"`.
  std::string expected() const;
  /// A keyword's name; empty if `value` is none.
  std::string_view keyword_of(std::int64_t value) const;

  std::string_view group{};  ///< the object that holds it, if that is not the recipe itself
  std::string_view name;
  Access access;
  Kind kind = Kind::keyword;
  std::span<const Keyword> keywords{};
  std::int64_t least = 0;
  std::int64_t most = 1;
};

/// In the order of printing. A group's fields are adjacent.
std::span<const RecipeField> recipe_fields();

struct Setting {
  const RecipeField* field;
  std::int64_t value;
};

/// Some or all of a layer's settings, in the table's order.
using Settings = std::vector<Setting>;

Settings settings_of(const LayerRecipe& recipe);
LayerRecipe with_settings(LayerRecipe recipe, const Settings& settings);

}  // namespace amaxis
