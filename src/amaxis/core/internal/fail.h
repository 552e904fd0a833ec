#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

#include "amaxis/core/error.h"

namespace amaxis {

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

/// Runs `call`, and puts "origin: " before the message of an error that it throws.
template <typename Call>
auto with_origin(std::string_view origin, const Call& call) {
  try {
    return call();
  } catch (const Error& error) {
    fail("{}: {}", origin, error.what());
  }
}

}  // namespace amaxis
