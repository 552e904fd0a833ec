#pragma once

// Runs a layer over a cache as a loop that generates and then learns would.

#include <algorithm>
#include <array>

#include "amaxis/attention/paged_cache.h"
#include "support/device_test.h"

namespace amaxis::test {

/// Three calls: a prefix of 6 tokens in pages of 4, then two that extend its four forks.
class ForkedCalls {
 public:
  static constexpr std::int64_t kTokens = 18;

  /// With `truncated`, one fork drops a token, and a fifth keeps the prefix's pages as they were.
  ForkedCalls(Context& ctx, bool truncated) : ctx_(ctx) {
    std::vector<PagedCache::Sequence> sequences = {cache_.create()};
    std::vector<std::vector<std::int64_t>> histories(1);
    std::int64_t token = 0;
    const auto extend = [&](PagedPlan& plan, std::initializer_list<std::pair<int, int>> counts) {
      std::vector<PagedCache::Extension> extensions;
      for (const auto& [index, count] : counts) {
        extensions.push_back({sequences[index], count});
        for (int i = 0; i < count; ++i) {
          histories[index].push_back(token++);
        }
      }
      cache_.extend(ctx, extensions, plan);
    };
    extend(plans_[0], {{0, 6}});
    for (int i = 0; i < 3; ++i) {
      sequences.push_back(cache_.fork(sequences[0]));
      histories.push_back(histories[0]);
    }
    if (truncated) {
      cache_.fork(sequences[0]);
      cache_.truncate(sequences[3], 5);
      histories[3].resize(5);
    }
    extend(plans_[1], {{0, 1}, {2, 3}, {1, 1}});
    extend(plans_[2], {{3, 2}, {0, 4}, {1, 1}});
    for (const auto& history : histories) {
      tokens_.insert(tokens_.end(), history.begin(), history.end());
      offsets_.push_back(std::ssize(tokens_));
    }
  }

  /// `x`, `y`, `dy` and `dx` are [kTokens, width]. `gradients` must accumulate.
  template <typename Layer>
  void train(Layer& layer, const TensorView& x, const TensorView& y, const TensorView& dy,
             const TensorView& dx, typename Layer::Gradients gradients) {
    const KeyValue storage = layer.add_storage(ctx_, cache_, x.dtype());
    gradients.cache = layer.add_storage(ctx_, cache_, DType::f32);
    std::array<typename Layer::Saved, 3> saved;
    for (int call = 0; call < 3; ++call) {
      saved[call] = layer.forward(ctx_, plans_[call], storage, rows(x, call), rows(y, call));
    }
    for (int call = 2; call >= 0; --call) {
      gradients.input = rows(dx, call);
      layer.backward(ctx_, plans_[call], storage, saved[call], rows(dy, call), gradients);
    }
    for (const TensorView& carried : {gradients.cache.k, gradients.cache.v}) {
      EXPECT_EQ(to_floats(ctx_, carried), std::vector<float>(carried.elements(), 0.0f));
    }
  }

  template <typename Layer>
  void evaluate(Layer& layer, const TensorView& x, const TensorView& y) {
    const KeyValue storage = layer.add_storage(ctx_, cache_, x.dtype());
    for (int call = 0; call < 3; ++call) {
      layer.evaluate(ctx_, plans_[call], storage, rows(x, call), rows(y, call));
    }
  }

  /// Where the four sequences start and end when each is written out whole.
  const std::vector<std::int64_t>& offsets() const { return offsets_; }

  /// A token's row for each of its copies. With `divided`, the copies add up to the row.
  Tensor written_out(const TensorView& rows, bool divided = false) const {
    const std::vector<float> values = to_floats(ctx_, rows);
    std::vector<float> copies;
    for (const std::int64_t token : tokens_) {
      const float share = divided ? 1.0f / std::ranges::count(tokens_, token) : 1.0f;
      for (std::int64_t i = 0; i < rows.size(1); ++i) {
        copies.push_back(share * values[token * rows.size(1) + i]);
      }
    }
    return from_floats(ctx_, copies, divided ? DType::f32 : rows.dtype(),
                       {std::ssize(tokens_), rows.size(1)});
  }

  /// Each token's sum over its copies.
  template <typename Values>
  std::vector<double> summed(const Values& copies) const {
    const std::size_t width = copies.size() / tokens_.size();
    std::vector<double> sums(kTokens * width);
    for (std::size_t i = 0; i < copies.size(); ++i) {
      sums[tokens_[i / width] * width + i % width] += copies[i];
    }
    return sums;
  }

 private:
  static TensorView rows(const TensorView& all, int call) {
    constexpr std::int64_t kStarts[] = {0, 6, 11, kTokens};
    return all.slice(0, kStarts[call], kStarts[call + 1]);
  }

  Context& ctx_;
  PagedCache cache_{12, 4};
  std::array<PagedPlan, 3> plans_;
  std::vector<std::int64_t> tokens_;
  std::vector<std::int64_t> offsets_ = {0};
};

}  // namespace amaxis::test
