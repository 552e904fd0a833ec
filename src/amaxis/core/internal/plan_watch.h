#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "amaxis/core/context.h"

namespace amaxis {

class SequencePlan;

/// Keeps a graph from replaying on a plan that no longer fits the tensors of its captured calls.
class PlanWatch {
 public:
  /// What a call's tensors have one row for, besides each token.
  enum class Rows : std::uint8_t { tokens, sequences };

  /// Does nothing unless a `Graph` is capturing.
  static void note_use(const Context& ctx, const SequencePlan& plan, Rows rows = Rows::tokens);
  static void note_update(const Context& ctx, const SequencePlan& plan);

 private:
  struct Sizes;
  class Part;

  std::map<const void*, std::weak_ptr<Sizes>> sizes_;  // by the plans' device memory
};

}  // namespace amaxis
