// Primitive attributes: output scales, rounding, post-ops and quantisation.
#pragma once

#include "core/data_type.h"
#include "core/range.h"

struct ps_post_ops {
  struct Entry {
    ps_primitive_kind_t kind;  // sum, eltwise or binary
    float scale = 1;
    ps_alg_kind_t alg = ps_alg_kind_undef;
    float alpha = 0;
    float beta = 0;
    ps_memory_desc_t src = {};
  };
  std::vector<Entry> entries;
};

namespace primserve {

struct Quantization {
  int role;
  Desc scales;
  Desc zero_points;
};

}  // namespace primserve

struct ps_primitive_attr {
  ps_round_mode_t round_mode = ps_round_nearest;
  int scale_mask = 0;
  std::vector<float> scales = {1.f};
  ps_post_ops post_ops;
  ps_memory_desc_t live_rows = {};
  std::vector<primserve::Quantization> quantization;
  float rnn_data_scale = 1;
  float rnn_data_shift = 0;
  std::vector<float> rnn_weights_scales = {1.f};  // one, or one per gate and output channel

  const primserve::Quantization& quantization_of(int role) const {
    static const primserve::Quantization none = {};
    const auto found = std::ranges::find(quantization, role, &primserve::Quantization::role);
    return found == quantization.end() ? none : *found;
  }

  bool has_scales() const { return scale_mask != 0 || scales[0] != 1; }
  bool has_rnn_quantization() const {
    return rnn_data_scale != 1 || rnn_data_shift != 0 || rnn_weights_scales.size() > 1 ||
           rnn_weights_scales[0] != 1;
  }
  bool leaves_values() const {
    return round_mode == ps_round_nearest && !has_scales() && post_ops.entries.empty();
  }
};

namespace primserve {

using Attributes = ps_primitive_attr;
using PostOp = ps_post_ops::Entry;

}  // namespace primserve
