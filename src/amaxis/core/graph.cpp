#include "amaxis/core/graph.h"

#include <utility>

#include "amaxis/core/internal/config.h"
#include "amaxis/core/internal/context_claim.h"
#include "amaxis/core/internal/context_impl.h"
#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/graph_runtime.h"
#include "amaxis/core/internal/profile_range.h"
#include "amaxis/core/internal/stream_capture.h"

namespace amaxis {
namespace {

// While it lives, what calls do to the host's state goes to a recording instead.
class RecordingScope {
 public:
  RecordingScope(ContextImpl& context, GraphRuntime& runtime, Recording& recording,
                 std::vector<std::string>& kernels)
      : context_(context),
        runtime_(runtime),
        launches_(context.kernel_launches),
        observer_(std::exchange(context.kernel_observer, [&kernels](std::string_view name) {
          kernels.emplace_back(name);
        })) {
    runtime.recording = &recording;
  }
  RecordingScope(const RecordingScope&) = delete;
  RecordingScope& operator=(const RecordingScope&) = delete;

  ~RecordingScope() {
    std::exchange(runtime_.recording, nullptr)->end_capture();
    context_.kernel_observer = std::move(observer_);
    context_.kernel_launches = launches_;
  }

 private:
  ContextImpl& context_;
  GraphRuntime& runtime_;
  std::int64_t launches_;
  std::function<void(std::string_view)> observer_;
};

}  // namespace

struct Graph::Impl {
  std::shared_ptr<ContextImpl> owner;
  std::function<void()> work;  // kept on a GPU too, for what it owns
  Recording recording;
  std::vector<std::string> kernels;
  std::unique_ptr<Executable> executable;  // null on the CPU
};

Graph::Graph(Context& ctx, std::function<void()> work) : Graph(ctx, std::move(work), {}) {}

Graph::Graph(Context& ctx, std::function<void()> work, const GraphOptions& options)
    : impl_(std::make_unique<Impl>()) {
  if (!work) fail("Graph: work: expected a function, got an empty one");
  impl_->owner = impl_of(ctx);
  impl_->work = std::move(work);
  impl_->recording.may_rely_on_priming = options.rely_on_priming;
  GraphRuntime* const runtime = graph_runtime(ctx);
  if (runtime == nullptr) return;
  refuse_capture(ctx, "Graph", "captures do not nest");
  const ProfileRange range(ctx, "Graph", "capture");
  const RecordingScope scope(*impl_->owner, *runtime, impl_->recording, impl_->kernels);
  impl_->executable = runtime->capture(ctx, impl_->work);
}

Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

bool Graph::can_replay() const {
  return impl_ && impl_->recording.can_replay();
}

void Graph::replay(Context& ctx) {
  if (!impl_) fail("Graph::replay: expected a graph, got one that was moved from");
  if (impl_of(ctx) != impl_->owner) {
    fail("Graph::replay: ctx: expected the context that captured the graph, got another");
  }
  if (!impl_->executable) return impl_->work();
  const ContextClaim claim(ctx, "Graph::replay");
  refuse_capture(ctx, "Graph::replay", "call the graph's function instead");
  const ProfileRange range(ctx, "Graph", "replay");
  impl_->recording.before_replay(ctx);
  for (const std::string& name : impl_->kernels) {
    note_kernel(ctx, name);
  }
  impl_->executable->launch();
  impl_->recording.after_replay(ctx);
}

bool is_stream_captured([[maybe_unused]] void* stream) {
#if AMAXIS_WITH_CUDA
  return cuda::is_handle_captured(stream);
#else
  return false;
#endif
}

}  // namespace amaxis
