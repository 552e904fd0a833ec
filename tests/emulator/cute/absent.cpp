#include "layouts.h"

namespace amaxis::emulator {

std::optional<CuteTables> cute_tables() {
  return std::nullopt;
}

}  // namespace amaxis::emulator
