// Weighted sums over separable windows, as in resampling.
#pragma once

#include "kernels/output.h"

namespace primserve {

struct StencilTap {
  int64_t offset;
  float weight;
};

// Neighbouring output pixels, channels last. A pixel's window has each of `rows` at each of its own
// columns, with the sum of their offsets and the product of their weights.
struct StencilRun {
  const float* src;
  const StencilTap* rows;
  int64_t row_count;
  const StencilTap* columns;
  const int64_t* bounds;  // pixel i has the columns from bounds[i] to bounds[i + 1]
  int64_t pixels;
  int64_t channels;
  Output out;
};

struct SamplingKernels {
  void (*stencil)(const StencilRun& run);
};

}  // namespace primserve
