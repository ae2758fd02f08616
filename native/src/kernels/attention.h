// The kernels of attention, apart from its two GEMMs.
#pragma once

#include "kernels/kernels.h"

namespace primserve {

// `count` rows of `cols` values.
struct RowBlock {
  float* data;
  int64_t stride;
  int count;
  int64_t cols;
};

struct AttentionKernels {
  // Raises each row's peak to its largest score, turns the scores into e^(score - peak), and adds
  // those to its sum. `factors` get what the row's earlier weights must be multiplied by.
  void (*online_softmax)(RowBlock scores, float* peaks, float* sums, float* factors);
  void (*scale_rows)(RowBlock rows, const float* factors);
};

}  // namespace primserve
