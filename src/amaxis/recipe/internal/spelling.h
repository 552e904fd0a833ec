#pragma once

#include <span>
#include <string>
#include <string_view>

namespace amaxis {

/// ASCII only, whatever the locale.
std::string lower_case(std::string_view text);

/// The candidate that `word` probably stands for, or nothing. Candidates are in lower case.
std::string_view near_miss(std::string_view word, std::span<const std::string_view> candidates);

}  // namespace amaxis
