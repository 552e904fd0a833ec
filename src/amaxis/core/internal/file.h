#pragma once

// POSIX files. Errors give the cause; the caller adds the file's name with `with_origin`.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>

namespace amaxis {

class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor();

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

/// The first `max_bytes` of a file or a pipe, or all of it if it is shorter.
std::string read_at_most(const std::filesystem::path& path, std::int64_t max_bytes);

/// A regular file, read from its start.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  std::int64_t size() const { return size_; }
  void read(std::span<std::byte> into);

 private:
  FileDescriptor file_;
  std::int64_t size_ = 0;
};

/// Replaces a file all at once. Until `commit`, bytes go to a hidden file beside it, which is
/// removed on failure or, after a kill, by a later AtomicFile in that folder.
class AtomicFile {
 public:
  /// Symbolic links are followed. A target that exists must be a regular file, and keeps its mode.
  explicit AtomicFile(const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  /// Once it returns, the new contents survive a loss of power.
  void commit();

 private:
  std::filesystem::path target_;
  std::filesystem::path temporary_;  // empty once renamed
  FileDescriptor file_;              // locked, to show that its writer is alive
};

}  // namespace amaxis
