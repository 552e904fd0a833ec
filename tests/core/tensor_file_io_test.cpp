#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "amaxis/core/internal/file.h"
#include "amaxis/core/tensor_file.h"
#include "support/scratch_folder.h"
#include "support/values.h"

namespace amaxis::test {
namespace {

namespace fs = std::filesystem;

TensorFile file_of(float value) {
  Context host(Device::cpu());
  const std::vector<float> values(10'000, value);
  TensorFile file;
  file.put(host, "w", TensorView(values.data(), DType::f32, Device::cpu(), {10'000}));
  return file;
}

float value_in(const fs::path& path) {
  return *TensorFile::load(path).at("w").data<float>();
}

// Saves in a child process whose files cannot grow past `max_bytes`, and returns its wait status.
// It exits with 0 if the save was refused for that reason.
int save_with_limit(const fs::path& path, rlim_t max_bytes, void (*at_limit)(int)) {
  const TensorFile file = file_of(2);
  const pid_t child = fork();
  if (child == 0) {
    const rlimit limit{max_bytes, max_bytes};
    setrlimit(RLIMIT_FSIZE, &limit);
    std::signal(SIGXFSZ, at_limit);
    _exit(is_refused([&] { file.save(path); }, {path.native(), "File too large"}) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

void kill_during_save(const fs::path& path, rlim_t after_bytes) {
  const int status = save_with_limit(path, after_bytes, [](int) { std::raise(SIGKILL); });
  ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

class TensorFileIo : public ::testing::Test {
 protected:
  ScratchFolder folder_;
  fs::path path_ = folder_ / "state.safetensors";
};

TEST_F(TensorFileIo, SaveWritesTheSerializedBytesAndNothingElse) {
  TensorFile::check_can_save(path_);
  EXPECT_EQ(folder_.entries(), 0);
  file_of(1).save(path_);
  EXPECT_EQ(folder_.entries(), 1);
  const std::string written = read_at_most(path_, 1 << 20);
  EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(written)), file_of(1).serialize()));
  EXPECT_EQ(TensorFile::load(path_).origin(), path_.native());
}

TEST_F(TensorFileIo, AFullDiskLeavesThePreviousFile) {
  file_of(1).save(path_);
  for (const rlim_t room : {0, 20, 20'000}) {
    EXPECT_EQ(save_with_limit(path_, room, SIG_IGN), 0);
    EXPECT_EQ(value_in(path_), 1);
    EXPECT_EQ(folder_.entries(), 1);
  }
}

TEST_F(TensorFileIo, KilledSavesLeaveThePreviousFileAndDoNotPileUp) {
  file_of(1).save(path_);
  for (const rlim_t bytes : {0, 20, 20'000, 40'000}) {
    kill_during_save(path_, bytes);
    EXPECT_EQ(value_in(path_), 1);
    EXPECT_EQ(folder_.entries(), 2);
  }
  file_of(3).save(path_);
  EXPECT_EQ(value_in(path_), 3);
  EXPECT_EQ(folder_.entries(), 1);
}

TEST_F(TensorFileIo, WhatAKilledSaveOfAnotherFileLeftGoesOnceItIsOld) {
  kill_during_save(folder_ / "other", 100);
  file_of(1).save(path_);
  EXPECT_EQ(folder_.entries(), 2);
  folder_.write(".notes", "mine");
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_.path())) {
    fs::last_write_time(entry, entry.last_write_time() - std::chrono::hours(2));
  }
  file_of(1).save(path_);
  EXPECT_EQ(folder_.entries(), 2);
  EXPECT_TRUE(fs::exists(folder_ / ".notes"));
}

TEST_F(TensorFileIo, ConcurrentSavesAllSucceed) {
  const auto save_often = [&](float value) {
    for (int i = 0; i < 10; ++i)
      EXPECT_NO_THROW(file_of(value).save(path_));
  };
  std::thread other(save_often, 1.0f);
  save_often(2);
  other.join();
  EXPECT_GT(value_in(path_), 0);
  EXPECT_EQ(folder_.entries(), 1);
}

TEST_F(TensorFileIo, SaveKeepsALinkAndAMode) {
  const fs::path link = folder_ / "latest";
  fs::create_symlink(path_.filename(), link);
  file_of(1).save(link);  // its target does not exist yet
  const fs::perms mode = fs::perms::owner_read | fs::perms::owner_write | fs::perms::group_write;
  fs::permissions(path_, mode);
  file_of(2).save(link);
  EXPECT_TRUE(fs::is_symlink(link));
  EXPECT_EQ(value_in(path_), 2);
  EXPECT_EQ(fs::status(path_).permissions(), mode);
}

TEST_F(TensorFileIo, SavesUnderTheLongestName) {
  const fs::path path = folder_ / std::string(255, 'n');
  file_of(1).save(path);
  EXPECT_EQ(value_in(path), 1);
}

TEST_F(TensorFileIo, RefusesWhatIsNotARegularFile) {
  const fs::path pipe = folder_ / "pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  fs::create_symlink("loop", folder_ / "loop");
  const TensorFile file = file_of(1);
  EXPECT_REFUSED(file.save(pipe), "pipe", "regular file");
  EXPECT_REFUSED(file.save(folder_.path()), "folder");
  EXPECT_REFUSED(file.save(folder_ / "loop"), "symbolic links");
  EXPECT_REFUSED(file.save(""), "file name");
  EXPECT_REFUSED(TensorFile::check_can_save(folder_ / "absent/w"), "absent/w", "No such file");
  EXPECT_REFUSED(TensorFile::load(pipe), "pipe", "regular file");
  EXPECT_REFUSED(TensorFile::load(folder_.path()), "folder");
  EXPECT_REFUSED(TensorFile::load(path_), "state.safetensors", "No such file");
  EXPECT_TRUE(fs::is_fifo(pipe));
  EXPECT_EQ(folder_.entries(), 2);
}

TEST_F(TensorFileIo, AnAlteredFileIsANamedError) {
  file_of(1).save(path_);
  std::string bytes = read_at_most(path_, 1 << 20);
  bytes.back() ^= 1;
  EXPECT_REFUSED(TensorFile::load(folder_.write("altered", bytes)), "altered: ", "checksum");
}

TEST_F(TensorFileIo, RefusesAFileLargerThanMemory) {
  const std::string size = std::to_string(std::int64_t{8} << 40);
  const std::string header =
      R"({"w":{"dtype":"U8","shape":[)" + size + R"(],"data_offsets":[0,)" + size + "]}}";
  std::string length(8, '\0');
  length[0] = static_cast<char>(header.size());
  const fs::path path = folder_.write("sparse", length + header);
  std::error_code error;
  fs::resize_file(path, length.size() + header.size() + std::stoll(size), error);
  if (error) GTEST_SKIP() << "this file system cannot hold a sparse file of 8 TiB";
  EXPECT_REFUSED(TensorFile::load(path), "sparse", "too large for memory");
}

}  // namespace
}  // namespace amaxis::test
