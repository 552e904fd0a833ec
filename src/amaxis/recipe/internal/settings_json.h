#pragma once

#include <span>
#include <string>
#include <string_view>

#include "amaxis/core/internal/json.h"
#include "amaxis/recipe/internal/fields.h"

namespace amaxis {

/// The settings that `object` gives. Errors start with the key's path, below `path`.
Settings read_settings(const Json& object, std::string_view path);

/// Refuses a key of `object` that is neither a setting nor one of `other_keys`.
void refuse_unknown_keys(const Json& object, std::string_view path,
                         std::span<const std::string_view> other_keys);

/// The members of a JSON object, without its braces. A group is one member.
std::string print_settings(const Settings& settings, std::string_view separator);

}  // namespace amaxis
