#pragma once

#include <fmt/core.h>

#include <utility>

#include "amaxis/core/error.h"

namespace amaxis {

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace amaxis
