// The kernel of int8 convolution by Winograd's F(4x4, 3x3).
#pragma once

#include "kernels/gemm_int8.h"

namespace primserve {

struct Int8WinogradTile {
  const uint8_t* src;  // the first of its 6x6 pixels, which are u8
  int64_t row;         // of its first output pixel
  int rows, cols;      // of its 4x4 outputs that exist
};

// Some tiles times some panels of filters.
struct Int8WinogradBlock {
  const Int8WinogradTile* tiles;
  int count;
  int64_t line_stride, pixel_stride;  // of the source
  int64_t groups;                     // of four input channels
  const int8_t* panels;               // in the format byte_panels, with the channels last
  int64_t panel_stride;
  int64_t cols;
  void* scratch;  // aligned for vectors
  Output out;     // of pixel 0
  int64_t width;  // of the output
};

struct Int8WinogradKernels {
  void (*run)(const Int8WinogradBlock& block);
  int64_t (*scratch_size)(int64_t tiles, int64_t groups);
  // The time of a product in 16 bits, over that of one in the int8 GEMM.
  double product_cost;
};

}  // namespace primserve
