// Winograd's transforms.
#pragma once

#include "kernels/output.h"

namespace primserve {

// Winograd's F(4x4, 3x3) turns a tile of 6x6 inputs into 36 values, one in each of 36 planes.
constexpr int kWinogradOutputs = 4;
constexpr int kWinogradInputs = 6;
constexpr int kWinogradPlanes = kWinogradInputs * kWinogradInputs;

// `count` values at the same place in each plane.
struct Planes {
  float* data;
  int64_t stride;
  int64_t count;
};

// A small image has so few tiles that a transformed weight is not worth storing. Its inputs are
// transformed to [chunks][planes][kFewTiles][kFewTilesChunk], whose strides are then constants.
constexpr int kFewTiles = 4;
// The nine taps of this many channels fit in L1.
constexpr int kFewTilesChunk = 32;
constexpr int kFewTilesPlane = kFewTiles * kFewTilesChunk + 16;

// One chunk of those inputs, and its part of one panel of filters.
struct FewTiles {
  const float* inputs;
  int64_t channels;
  const float* taps;
  int64_t tap_stride;
  int64_t next_taps;  // from `taps` to those that will be needed next
  Planes products;    // each [kFewTiles][nr], of which `count` columns are wanted
  bool accumulate;
};

struct WinogradKernels {
  // `pixels` point to the tile's 36 inputs, of which channels from `first` on are read.
  void (*input)(const float* const* pixels, int64_t first, Planes out);
  // Whether the tile's first rows x cols outputs are safe from the inputs outside their own
  // windows.
  bool (*is_safe)(const float* const* pixels, int64_t channels, int rows, int cols);
  // Makes the six planes of one row of the tile, from nine taps that lie `tap_stride` apart.
  void (*weights)(const float* taps, int64_t tap_stride, int row, Planes out);
  // Makes the products of one row of planes, with the weights transformed in registers. NULL where
  // that would not pay.
  void (*multiply_few)(const FewTiles& args, int row);
  // Writes the tile's first rows x cols pixels, in an image that is `width` pixels wide.
  void (*output)(Planes in, const Output& out, int64_t width, int rows, int cols);
};

}  // namespace primserve
