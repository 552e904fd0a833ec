#include "amaxis/core/internal/profile_range.h"

#include <fmt/core.h>

#include "amaxis/core/internal/config.h"

namespace amaxis {

ProfileRange::ProfileRange(const Context& ctx, std::string_view owner, std::string_view call)
    : open_(ctx.device().is_cuda()) {
  if (!open_) return;
  // A long name loses its start, as its end tells layers apart.
  constexpr std::size_t kMaxOwner = 200;
  if (owner.size() > kMaxOwner) owner.remove_prefix(owner.size() - kMaxOwner);
  char name[256];
  *fmt::format_to_n(name, sizeof name - 1, "{}.{}", owner, call).out = '\0';
  if constexpr (AMAXIS_WITH_CUDA) cuda::push_range(name);
}

ProfileRange::~ProfileRange() {
  if constexpr (AMAXIS_WITH_CUDA) {
    if (open_) cuda::pop_range();
  }
}

}  // namespace amaxis
