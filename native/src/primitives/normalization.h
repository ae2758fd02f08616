// What batch and layer normalisation have in common.
#pragma once

#include "core/primitive.h"

namespace primserve {

// Scales and shifts run along `channel_axis`. Batch normalisation has statistics for each index of
// that axis, and layer normalisation for each index of the others.
struct Normalization {
  void check() const;
  std::vector<Argument> arguments() const;
  std::string describe() const;

  bool has_statistics() const {
    return flags & ps_use_global_stats || prop_kind == ps_forward_training;
  }
  int64_t channels() const { return data.dims[channel_axis]; }

  // A missing scale is 1, and a missing shift 0.
  Operand scale(const Args& args) const;
  Operand shift(const Args& args) const;

  void run_reference(int threads, const Args& args) const;

  ps_prop_kind_t prop_kind;
  Desc data;
  Desc statistics;
  int channel_axis;
  bool statistics_per_channel;
  float epsilon;
  unsigned flags;
};

}  // namespace primserve
