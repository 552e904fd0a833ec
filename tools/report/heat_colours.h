#pragma once

#include <string>
#include <string_view>

namespace amaxis::tools {

constexpr std::string_view kNotFp8Colour = "#d5d9de";
constexpr std::string_view kNotFiniteColour = "#00a5e0";

/// The colour of a share from 0 to 1, on a log scale.
std::string share_colour(double share);

/// A figure that explains all the colours of a heat map.
std::string heat_legend(double left);

}  // namespace amaxis::tools
