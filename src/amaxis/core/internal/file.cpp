#include "amaxis/core/internal/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>
#include <random>
#include <system_error>

#include "amaxis/core/internal/fail.h"

namespace amaxis {
namespace {

namespace fs = std::filesystem;
using Status = struct stat;

constexpr std::string_view kTemporarySuffix = ".amaxis-tmp";

[[noreturn]] void fail_to(std::string_view action, int code = errno) {
  fail("cannot {}: {}", action, std::generic_category().message(code));
}

void require_regular(const Status& status) {
  if (S_ISDIR(status.st_mode)) fail("expected a file, got a folder");
  if (!S_ISREG(status.st_mode)) fail("expected a regular file, got a device, pipe or socket");
}

// Returns how many bytes came: fewer than asked only at the end of the file.
std::size_t read_fully(const FileDescriptor& file, std::span<std::byte> into) {
  std::size_t done = 0;
  while (done < into.size()) {
    const ssize_t count = ::read(file.get(), into.data() + done, into.size() - done);
    if (count == 0) break;
    if (count > 0) {
      done += count;
    } else if (errno == EISDIR) {
      fail("expected a file, got a folder");
    } else if (errno != EINTR) {
      fail_to("read");
    }
  }
  return done;
}

// Unlike fs::canonical, it also follows a link whose target does not exist yet.
fs::path follow_links(fs::path path) {
  constexpr int kMaxLinks = 40;
  for (int links = 0; links <= kMaxLinks; ++links) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) return path;
    path = path.parent_path() / next;
  }
  fail_to("write", ELOOP);
}

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

// False if another holds it. A file system without locks counts as free.
bool try_lock(const FileDescriptor& file) {
  return ::flock(file.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

// Locks may not reach across the machines of a cluster, where other ranks write their own files
// into the same folder. So a temporary file of another target must also have long been idle.
void remove_abandoned(const fs::path& folder, std::string_view own_prefix) {
  constexpr std::time_t kIdleSeconds = 3600;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with('.') || !name.ends_with(kTemporarySuffix)) continue;
    const FileDescriptor file(
        ::open(entry->path().c_str(), O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    Status status{};
    if (!file || ::fstat(file.get(), &status) != 0) continue;
    const bool idle = std::time(nullptr) - status.st_mtime > kIdleSeconds;
    if ((idle || name.starts_with(own_prefix)) && try_lock(file)) ::unlink(entry->path().c_str());
  }
}

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) ::close(number_);
}

std::string read_at_most(const fs::path& path, std::int64_t max_bytes) {
  const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) fail_to("open");
  std::string text(max_bytes, '\0');
  text.resize(read_fully(file, std::as_writable_bytes(std::span(text))));
  return text;
}

// Without O_NONBLOCK, opening a pipe would wait for a writer before it could be refused.
InputFile::InputFile(const fs::path& path)
    : file_(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  Status status{};
  if (!file_ || ::fstat(file_.get(), &status) != 0) fail_to("open");
  require_regular(status);
  size_ = status.st_size;
}

void InputFile::read(std::span<std::byte> into) {
  if (read_fully(file_, into) != into.size()) fail("truncated while it was being read");
}

AtomicFile::AtomicFile(const fs::path& path) : target_(follow_links(path)) {
  Status previous{};
  const bool exists = ::stat(path.c_str(), &previous) == 0;
  if (!exists && errno != ENOENT) fail_to("write");
  if (exists) require_regular(previous);
  if (exists && ::access(path.c_str(), W_OK) != 0) fail_to("write");
  if (!target_.has_filename()) fail("expected a file name");

  // A hash stands for the target's name, which may already be as long as names can be.
  const std::string prefix = fmt::format(".{:016x}-", fs::hash_value(target_.filename()));
  remove_abandoned(folder_of(target_), prefix);

  const mode_t mode = exists ? previous.st_mode & 0777 : 0666;
  std::random_device random;
  for (bool held = false; !held;) {
    temporary_ = folder_of(target_) / fmt::format("{}{:08x}{}", prefix, random(), kTemporarySuffix);
    file_ =
        FileDescriptor(::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    if (!file_ && errno != EEXIST) fail_to("create a file in its folder");
    // Before the lock is taken, a concurrent writer can mistake the new file for an abandoned one.
    held = file_ && try_lock(file_) && ::access(temporary_.c_str(), F_OK) == 0;
  }
  if (exists) ::fchmod(file_.get(), mode);  // undoes the umask, where the file system has modes
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(file_.get(), bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_to("write");
    if (count > 0) bytes = bytes.subspan(count);
  }
}

void AtomicFile::commit() {
  const FileDescriptor folder(::open(folder_of(target_).c_str(), O_RDONLY | O_CLOEXEC));
  if (!folder) fail_to("open its folder");
  if (::fsync(file_.get()) != 0) fail_to("write");
  if (::rename(temporary_.c_str(), target_.c_str()) != 0) fail_to("replace it");
  temporary_.clear();
  // EINVAL: this file system has no such thing as flushing a folder.
  if (::fsync(folder.get()) != 0 && errno != EINVAL) fail_to("flush its folder");
}

}  // namespace amaxis
