// A tensor of heads as TMA sees it.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "amaxis/core/internal/heads.h"
#include "amaxis/core/internal/sequences.h"

namespace amaxis::cuda {

// A tile has `rows` rows. Each token gives it the rows of `heads` consecutive heads.
struct TileRows {
  int rows;
  int heads = 1;
};

// Goes to a kernel inside a __grid_constant__ parameter.
struct HeadsMap {
  CUtensorMap map{};
  bool usable = false;  // if not, the kernel has to gather the rows itself
  bool batched = false;
};

// For a 16-bit tensor of whole groups with `heads` heads, whose tokens divide as `sequences` says.
// The map is not usable where TMA cannot follow the strides or the rows.
HeadsMap map_heads(const Heads& tensor, const Sequences& sequences, int heads, TileRows tile);

}  // namespace amaxis::cuda
