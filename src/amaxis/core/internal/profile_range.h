#pragma once

#include <string_view>

#include "amaxis/core/context.h"

namespace amaxis {

/// Names the work of a scope in a GPU profile, as the NVTX range "owner.call". Does nothing on the
/// CPU, and never allocates.
class ProfileRange {
 public:
  ProfileRange(const Context& ctx, std::string_view owner, std::string_view call);
  ProfileRange(const ProfileRange&) = delete;
  ProfileRange& operator=(const ProfileRange&) = delete;
  ~ProfileRange();

 private:
  bool open_;
};

namespace cuda {
void push_range(const char* name);
void pop_range();
}  // namespace cuda

}  // namespace amaxis
