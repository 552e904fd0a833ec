#include "amaxis/recipe/internal/spelling.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace amaxis {
namespace {

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

bool contains(std::string_view text, std::string_view part) {
  constexpr std::size_t kShortestTellingPart = 4;
  return part.size() >= kShortestTellingPart && text.find(part) != std::string_view::npos;
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::string_view near_miss(std::string_view word, std::span<const std::string_view> candidates) {
  constexpr std::size_t kLongestWord = 64;
  if (word.size() > kLongestWord) return {};
  const std::string lower = lower_case(word);

  std::string_view nearest;
  std::size_t least = kLongestWord;
  for (const std::string_view candidate : candidates) {
    const std::size_t distance = edit_distance(lower, candidate);
    const bool mistyped = distance <= (candidate.size() + 2) / 3;
    const bool shortened_or_extended = contains(candidate, lower) || contains(lower, candidate);
    if ((mistyped || shortened_or_extended) && distance < least) {
      nearest = candidate;
      least = distance;
    }
  }
  return nearest;
}

}  // namespace amaxis
