// The kernels that combine the taps of a window, channel by channel.
#pragma once

#include "kernels/output.h"

namespace primserve {

struct Tap {
  const void* src;
  const float* weights;
};

// Neighbouring output pixels, channels last, whose windows have the same taps inside the input.
struct WindowRun {
  const Tap* taps;  // of the first pixel
  int64_t tap_count;
  int64_t step;  // from one pixel's taps to the next one's
  int64_t pixels;
  int64_t channels;
  Output out;  // if its epilogue is quantised, the taps point to s8 or u8
};

struct WindowKernels {
  void (*depthwise)(const WindowRun& run);
  // As depthwise, but each tap has one weight for all channels.
  void (*weighted_taps)(const WindowRun& run);
  void (*pool_max)(const WindowRun& run);
  void (*pool_sum)(const WindowRun& run);
  // pool_max of one pixel, without an epilogue. `winners` get the weight of the first tap that won.
  void (*pool_winners)(const WindowRun& run, float* winners);
};

}  // namespace primserve
