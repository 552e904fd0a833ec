#pragma once

#include <functional>
#include <memory>

#include "amaxis/core/context.h"
#include "amaxis/core/export.h"

namespace amaxis {

struct GraphOptions {
  /// Leaves out the amax passes of the roles that are primed at the capture, which makes replays
  /// faster. `can_replay` is then false whenever one of those roles has been un-primed.
  bool rely_on_priming = false;
};

/// Work that is captured once as a CUDA graph, and then queued with one launch. On the CPU a replay
/// calls the function. See docs/graphs.md. Move-only.
class AMAXIS_API Graph {
 public:
  /// Captures what `work` queues on the context's stream, and runs none of it. Addresses, shapes
  /// and host values are fixed from then on, so what `work` uses must outlive the graph. The pool
  /// memory that it took stays reserved for as long. `work` may not wait for the device. If it
  /// throws, the context and the layers are as they were.
  Graph(Context& ctx, std::function<void()> work);
  Graph(Context& ctx, std::function<void()> work, const GraphOptions& options);
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  /// Queues the work, and keeps the host's counts as a plain call would. Takes the context that
  /// captured it. Refuses, with the reason, unless `can_replay`.
  void replay(Context& ctx);

  /// False while a replay would differ from a plain call: a step whose health is to be measured, a
  /// plan of another size, a weight that has moved. Call the function itself then.
  bool can_replay() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Whether a graph is being captured on this `cudaStream_t`, by anyone.
AMAXIS_API bool is_stream_captured(void* stream);

}  // namespace amaxis
