#include "amaxis/core/cpu/system_memory.h"

#include <gtest/gtest.h>

#include "support/scratch_folder.h"

namespace amaxis::test {
namespace {

TEST(SystemMemory, IsTheLeastOfTheMachinesAndEveryCgroupsRoom) {
  const ScratchFolder root;
  std::filesystem::create_directories(root / "proc/self");
  std::filesystem::create_directories(root / "sys/fs/cgroup/job/step");
  root.write("proc/meminfo", "MemTotal: 16 kB\nMemAvailable:    8 kB\n");
  root.write("proc/self/cgroup", "0::/job/step\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(cpu::available_system_memory(root.path()), 8192);

  root.write("sys/fs/cgroup/job/memory.max", "5000\n");
  root.write("sys/fs/cgroup/job/memory.stat", "anon 1000\nfile 3000\n");
  EXPECT_EQ(cpu::available_system_memory(root.path()), 4000);
}

}  // namespace
}  // namespace amaxis::test
