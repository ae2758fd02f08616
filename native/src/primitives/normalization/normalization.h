// What batch and layer normalisation have in common.
#pragma once

#include "kernels/output.h"
#include "primitives/layer.h"

namespace primserve {

inline constexpr float kZero = 0;
constexpr Operand kZeros = {&kZero, false};

// An f32 mean is off by a few roundings of its own size, and normalising divides that by the
// standard deviation. Up to a ratio of 8 the result keeps six digits. Beyond it, or if a sum has
// overflowed, the statistics are taken again in double.
inline bool needs_double(float mean, float variance) {
  return mean * mean > 64 * variance || variance == INFINITY;
}

struct Moments {
  // Of `runs` runs of `length` values. Unless it `centres` them, the mean is taken as 0.
  Moments(const float* data, int64_t length, int64_t runs = 1, int64_t stride = 0,
          bool centres = true);

  double mean, variance;
};

// Scales and shifts run along `channel_axis`. Batch normalisation has statistics for each index of
// that axis, and layer normalisation for each index of the others.
struct Normalization {
  void check() const;
  std::vector<Argument> arguments() const;
  std::string describe() const;

  bool has_statistics() const {
    return flags & ps_use_global_stats || prop_kind == ps_forward_training ||
           goes_backward(prop_kind);
  }
  bool has_weight_gradients() const {
    return prop_kind == ps_backward && flags & (ps_use_scaleshift | ps_use_scale | ps_use_shift);
  }
  int64_t channels() const { return data.dims[channel_axis]; }

  // A missing scale is 1, and a missing shift 0.
  Operand scale(const Args& args) const;
  Operand shift(const Args& args) const;

  // NULL for one that is not wanted.
  float* diff_scale(const Args& args) const;
  float* diff_shift(const Args& args) const;

  // Which results a fused ReLU let through: a byte each, in the order of the data.
  Desc workspace() const;
  // The scales, as a tensor that broadcasts to the data.
  Desc channel_desc() const;

  void run_reference(int threads, const Args& args) const;

  ps_prop_kind_t prop_kind;
  Desc data;
  Desc diff;
  Desc statistics;
  int channel_axis;
  bool statistics_per_channel;
  float epsilon;
  unsigned flags;
};

}  // namespace primserve
