#pragma once

#include "amaxis/attention/paged_cache.h"
#include "amaxis/torch/interop.h"

namespace amaxis::nn {

/// One layer's pages of keys and values. Like an RNN's hidden state, it ties each call to those
/// before it, so gradients reach the calls that appended earlier tokens.
struct PagedStorage {
  at::Tensor k;  ///< [pages, page_size, heads, size]
  at::Tensor v;

  /// Makes the tokens so far constants. Call it after a backward pass, before the next forward.
  void detach() { links.clear(); }

  /// The graph's stand-ins for `k` and `v` as the last call left them. They have no memory.
  std::vector<at::Tensor> links{};
  /// That of the last call's plan, by which a backward pass knows that its pages are intact.
  std::shared_ptr<std::int64_t> generation = std::make_shared<std::int64_t>(0);
};

}  // namespace amaxis::nn
