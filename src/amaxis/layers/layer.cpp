#include "amaxis/layers/layer.h"

#include "amaxis/layers/internal/scaled_weight.h"

namespace amaxis {

std::vector<ScaledWeight*> Layer::scaled_weights() {
  return scaled_weights_of(linears());
}

void Layer::release_weights() {
  for (ScaledWeight* weight : scaled_weights()) {
    weight->release();
  }
}

}  // namespace amaxis
