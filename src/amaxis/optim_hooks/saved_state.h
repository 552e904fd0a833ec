#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "amaxis/core/export.h"
#include "amaxis/core/tensor_file.h"
#include "amaxis/layers/linear.h"

namespace amaxis {

/// One layer's scaling state as a file holds it.
struct SavedLayer {
  std::string name;
  LayerRecipe recipe;
  ScalingSnapshot state;  ///< of a layer with experts, the first one's

  std::vector<ScalingSnapshot> experts{};  ///< each expert's state; empty if there are none
  /// A value for each expert, if a `Moe` keeps its router's state with this layer; or both empty.
  std::vector<float> choice_bias{};
  std::vector<float> loads{};  ///< rows since the last `after_step`

  /// As `ScalingState::read_all` gives them: the experts' states, or else `state` alone.
  std::span<const ScalingSnapshot> states() const {
    return experts.empty() ? std::span(&state, 1) : std::span(experts);
  }
};

struct LoadOptions {
  /// Loads the layers that both sides have and reports the rest, instead of refusing.
  bool partial = false;
  /// Saved names, each with the name that its layer has now.
  std::map<std::string, std::string> renamed{};
};

struct LoadReport {
  std::vector<std::string> missing;  ///< in the model but in no file; left as they were
  std::vector<std::string> unknown;  ///< in a file but not in the model
};

/// Adds the layers' scaling state to `file`, which may hold a loop's own tensors and other layers'
/// state too. Waits for the stream.
AMAXIS_API void save_scaling_state(Context& ctx, std::span<Linear* const> layers, TensorFile& file);
/// The same, for all of a layer's `scaled_weights`, which may have experts.
AMAXIS_API void save_scaling_state(Context& ctx, Layer& layer, TensorFile& file);

/// Verifies and returns the scaling state in `file`, in the order it was saved.
AMAXIS_API std::vector<SavedLayer> read_scaling_state(const TensorFile& file);

/// All or nothing. The layers may be spread over several files. See docs/saved_state.md.
AMAXIS_API LoadReport load_scaling_state(Context& ctx, std::span<Linear* const> layers,
                                         std::span<const TensorFile> files,
                                         const LoadOptions& options = {});
AMAXIS_API LoadReport load_scaling_state(Context& ctx, Layer& layer,
                                         std::span<const TensorFile> files,
                                         const LoadOptions& options = {});

}  // namespace amaxis
