// The kernel of f32 depthwise convolution.
#pragma once

#include "kernels/window.h"

namespace primserve {

// A tile has this many pixels, whose accumulators cover the latency of two FMA units.
constexpr int kSlidingPixels = 8;

// Neighbouring output pixels of one image row, channels last.
struct SlidingRun {
  // For each row of the window that lies inside the input: that row's start, and its first weights.
  const Tap* rows;
  int64_t row_count;
  int64_t width, stride, spacing;  // of the window, in columns
  int64_t first;       // the column of the first pixel's first tap, maybe in the padding
  int64_t inputs;      // the columns in a row
  int64_t step;        // from one column to the next
  int64_t tap_stride;  // from one tap's weights to the next one's
  int64_t pixels;
  int64_t channels;
  Output out;
  bool prefetches;
};

struct DepthwiseKernels {
  void (*slide)(const SlidingRun& run);
};

}  // namespace primserve
