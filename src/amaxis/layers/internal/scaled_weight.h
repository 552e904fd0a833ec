#pragma once

#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "amaxis/fp8/scaling_state.h"
#include "amaxis/layers/layer.h"
#include "amaxis/recipe/recipe.h"

namespace amaxis {

class CastBatch;
class HealthProbe;
struct AmaxHint;
struct LoadBalance;

struct ExpertRange {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// A weight matrix with a scaling state of its own: all that the hooks know of a layer. It stays at
/// its address when its layer moves.
class ScaledWeight {
 public:
  /// Where a weight is, or null once it is destroyed.
  using Link = std::shared_ptr<ScaledWeight*>;

  ScaledWeight() = default;
  ScaledWeight(const ScaledWeight&) = delete;
  ScaledWeight& operator=(const ScaledWeight&) = delete;

  /// Its key in saved state and in reports.
  virtual const std::string& name() const = 0;
  /// The whole recipe. Its own settings are `scaling().recipe()`.
  virtual const Recipe& recipe() const = 0;
  virtual const TensorView& master() const = 0;
  virtual ScalingState& scaling() = 0;
  virtual HealthProbe& health() = 0;

  /// Those of the state's experts whose weights this rank has.
  virtual ExpertRange held_experts() const { return {}; }
  /// That of the router that feeds the experts, if a `Moe` owns them.
  virtual LoadBalance* load_balance() { return nullptr; }

  /// Marks the cast as stale.
  virtual void weights_changed() = 0;
  /// Casts anew, or adds the cast to `batch`, which must run before the weight is next used.
  virtual void recast(Context& ctx, CastBatch& batch, const AmaxHint& hint) = 0;
  /// As `Layer::release_weights`.
  virtual void release() = 0;
  virtual bool is_released() const = 0;
  static constexpr const char* kReleased = "its weights were released; rebind it first";

  /// Names a weight of the same layer that may have been saved without this one. If a load finds
  /// only that one, this one starts afresh at its step.
  void set_older_sibling(std::string sibling) { older_sibling_ = std::move(sibling); }
  const std::optional<std::string>& older_sibling() const { return older_sibling_; }

  Link make_link();
  /// When one layer is assigned to another of the same name, it takes that one's place in the
  /// hooks. Either may be null.
  static void pass_links_on(ScaledWeight* outgoing, ScaledWeight* incoming) noexcept;

 protected:
  ~ScaledWeight() { point_links_at(nullptr); }

 private:
  void point_links_at(ScaledWeight* place) noexcept;

  std::list<std::weak_ptr<ScaledWeight*>> links_;
  std::optional<std::string> older_sibling_;
};

using ScaledWeights = std::span<ScaledWeight* const>;

/// A null layer gives a null weight.
std::vector<ScaledWeight*> scaled_weights_of(std::span<Linear* const> linears);

}  // namespace amaxis
