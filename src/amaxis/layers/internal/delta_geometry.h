#pragma once

#include "amaxis/core/internal/check.h"
#include "amaxis/layers/gated_delta.h"

namespace amaxis {

/// The sizes of a GatedDelta layer, and the parts of its fused tensors.
struct DeltaGeometry {
  std::int64_t key_heads;
  std::int64_t heads;
  std::int64_t key_size;
  std::int64_t value_size;
  std::int64_t decays_per_head;
  std::int64_t z_columns;  // of the gates' projection
  std::int64_t a_columns;
  std::int64_t conv_width;

  std::int64_t qk_columns() const { return 2 * key_heads * key_size; }
  std::int64_t v_columns() const { return heads * value_size; }
  std::int64_t qkv_columns() const { return qk_columns() + v_columns(); }
  std::int64_t gate_columns() const { return z_columns + a_columns + heads; }

  Shape qk_shape(std::int64_t tokens) const { return {tokens, 2 * key_heads, key_size}; }
  Shape v_shape(std::int64_t tokens) const { return {tokens, heads, value_size}; }
  Shape g_shape(std::int64_t tokens) const { return {tokens, heads, decays_per_head}; }
  Shape history_shape(std::int64_t sequences) const {
    return {sequences, conv_width - 1, qkv_columns()};
  }
  Shape state_shape(std::int64_t sequences) const {
    return {sequences, heads, key_size, value_size};
  }

  // Parts of [tokens, 2 Hk, K].
  TensorView q(const TensorView& qk) const { return qk.slice(1, 0, key_heads); }
  TensorView k(const TensorView& qk) const { return qk.slice(1, key_heads, 2 * key_heads); }

  // Parts of the gates' projection.
  TensorView z(const TensorView& gates) const { return gates.slice(1, 0, z_columns); }
  TensorView a(const TensorView& gates) const {
    return gates.slice(1, z_columns, z_columns + a_columns);
  }
  TensorView b(const TensorView& gates) const {
    return gates.slice(1, z_columns + a_columns, gate_columns());
  }
};

DeltaGeometry check_delta_geometry(const Check& check, const GatedDelta::Weights& weights,
                                   const GatedDelta::Options& options);

}  // namespace amaxis
