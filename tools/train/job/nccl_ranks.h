#pragma once

#include <functional>

#include "train/ranks.h"

namespace amaxis::tools {

/// Copies the leader's bytes to every rank.
using Broadcast = std::function<void(void* data, int bytes)>;

/// A communicator of all ranks, each on its own GPU. Only in a build with NCCL.
ncclComm* connect_nccl(const Ranks& ranks, Device device, const Broadcast& broadcast);
void disconnect_nccl(ncclComm* communicator);

}  // namespace amaxis::tools
