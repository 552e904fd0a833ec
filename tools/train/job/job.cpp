#include "train/job/job.h"

#include <cstdlib>
#include <string_view>

#include "amaxis/core/error.h"

namespace amaxis::tools {
namespace {

// Open MPI's launcher sets the first, and those of MPICH and Slurm one of the others. Starting MPI
// in a lone process would cost time, and can fail.
bool was_launched() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* size = std::getenv(variable)) return std::string_view(size) != "1";
  }
  return AMAXIS_TOOLS_MPI && std::getenv("PMIX_RANK") != nullptr;
}

}  // namespace

bool Job::all_have(const std::string& text) {
  const auto hash = static_cast<std::int64_t>(std::hash<std::string>{}(text) >> 1);
  const std::int64_t most = largest(hash);
  return most == -largest(-hash);
}

std::unique_ptr<Job> start_job() {
  if (!was_launched()) return std::make_unique<Job>();
  if constexpr (AMAXIS_TOOLS_MPI) return start_mpi_job();
  throw Error(
      "several ranks were started, but amaxis was built without MPI; install Open MPI and build "
      "again");
}

}  // namespace amaxis::tools
