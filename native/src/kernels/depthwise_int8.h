// The kernel of int8 depthwise convolution.
#pragma once

#include "kernels/gemm_int8.h"

namespace primserve {

// A block of outputs, channels last: whole rows of an image, or a part of one row. It has at most
// kMaxInt8Rows pixels.
struct Int8DepthwiseBlock {
  int rows, cols;
  int64_t channels;
  // The window. Its depth is counted in its height.
  int64_t height, width;
  int64_t stride, spacing;  // along a row
  // The pixels under a row of windows: padding, then some of the source, then padding.
  int64_t before, inside, after;
  int64_t pixel_stride;
  // [rows][height]: the first of those in the source, or in a row that is all padding.
  const uint8_t* const* sources;
  const int8_t* weights;  // [height][width][channels]
  int64_t tap_stride;
  void* scratch;  // aligned for vectors
  Output out;
};

struct Int8DepthwiseKernels {
  void (*run)(const Int8DepthwiseBlock& block);
  // The bytes that a block needs, if `span` pixels lie under a row of its windows.
  int64_t (*scratch_size)(int64_t height, int64_t width, int64_t span);
};

}  // namespace primserve
