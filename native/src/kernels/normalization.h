// Layer normalisation of a few rows at a time, so that one row's sums overlap with the next one's.
#pragma once

#include "kernels/output.h"

namespace primserve {

// `count` rows of `length` values, end to end.
struct NormRows {
  const float* data;
  int64_t count;
  int64_t length;
};

struct NormalizationKernels {
  // Unless it `centres` them, the means are taken as 0.
  void (*moments)(NormRows src, bool centres, float* means, float* variances);
  // dst = (src - mean) / sqrt(variance + epsilon) * scale + shift
  void (*normalize)(NormRows src, const float* means, const float* variances, float epsilon,
                    Operand scale, Operand shift, float* dst);
};

}  // namespace primserve
