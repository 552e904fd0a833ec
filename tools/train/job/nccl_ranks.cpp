#include "train/job/nccl_ranks.h"

#include <fmt/core.h>
#include <nccl.h>

#include "amaxis/core/error.h"

namespace amaxis::tools {
namespace {

void check(ncclResult_t status) {
  if (status == ncclSuccess) return;
  throw Error(
      fmt::format("NCCL could not connect the ranks: {}. Each needs a GPU of its own; "
                  "NCCL_DEBUG=WARN tells more",
                  ncclGetErrorString(status)));
}

}  // namespace

ncclComm* connect_nccl(const Ranks& ranks, Device device, const Broadcast& broadcast) {
  ncclUniqueId id{};
  if (ranks.leads()) check(ncclGetUniqueId(&id));
  broadcast(&id, sizeof id);
  if (cudaSetDevice(device.index()) != cudaSuccess) throw Error("cannot use " + to_string(device));
  ncclComm_t communicator = nullptr;
  check(ncclCommInitRank(&communicator, ranks.count, id, ranks.rank));
  return communicator;
}

void disconnect_nccl(ncclComm* communicator) {
  ncclCommDestroy(communicator);
}

}  // namespace amaxis::tools
