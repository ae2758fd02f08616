// The kernels of attention. They read keys and values from pages, which are either those of a KV
// cache or packed for the occasion.
#pragma once

#include "kernels/kernels.h"

namespace primserve {

constexpr int kPageTokens = PS_PAGE_TOKENS;

// Each block of keys gets a softmax of its own, and the blocks' results are merged in order. That
// sets the order of a row's sums, so this size depends on nothing. With heads of 64 values in f32,
// a block takes 128 KB of L2, and a tile's scores take 6 KB of L1.
constexpr int kBlockKeys = 256;
constexpr int kBlockPages = kBlockKeys / kPageTokens;

// Six rows of two vectors fill 16 registers, and of four vectors 32.
constexpr int kTileQueries = 6;

// A page holds values [kPageTokens][value_size], and then keys [key_size][kPageTokens]. In that
// order, a vector that runs past the last value is still inside the page.
struct PageFormat {
  ps_data_type_t type;  // f32 or f16
  int64_t key_size;
  int64_t value_size;
};

// The keys and values of some tokens of one head.
struct Tokens {
  const float* keys;
  int64_t key_stride;
  const float* values;
  int64_t value_stride;
  int count;
};

struct KeyBlock {
  const void* pages[kBlockPages];
  // Unless NULL: for each page, what to prefetch while its keys are read, and while its values are.
  const void* const* ahead_of_keys;
  const void* const* ahead_of_values;
  const uint8_t* live;  // unless NULL, a flag for each key. The values of the others are zeros
};

// What is the same for all tiles of an operation.
struct AttentionSettings {
  PageFormat format;
  float scale;
  float mask_threshold;
  bool hides_nan;
};

// Some queries, and what each sees of one block of keys.
struct QueryTile {
  int rows;
  const float* queries[kTileQueries];
  const float* biases[kTileQueries];  // NULL, or one for each key of the block
  int begins[kTileQueries];
  int ends[kTileQueries];
  int begin, end;  // of the keys that any row sees
  // Each row's state: its largest score so far, the sum of e^(score - peak), and the values
  // weighted likewise. They start as -FLT_MAX, 0, and anything.
  float* peaks;
  float* sums;
  float* dst[kTileQueries];
  bool continues;  // dst holds earlier blocks
  bool finishes;   // dst is then divided by the sum
};

// The states that blocks gave, each on its own, for one query. Blocks lie `stride` apart.
struct BlockStates {
  const float* peaks;
  const float* sums;
  const float* values;
  int64_t stride;
  int64_t count;
};

// Rows of `size` values to rotate, each by `pairs` angles.
struct Rotation {
  int64_t size;
  int64_t pairs;
  bool interleaved;
  int64_t src_stride;
  int64_t angle_stride;
  int64_t dst_stride;
};

struct AttentionKernels {
  // Writes tokens from place `slot` on. It may overwrite the places after them.
  void (*write_page)(const PageFormat& format, const Tokens& tokens, void* page, int slot);
  // Adds a block to each row's state. A row's bits do not depend on the other rows of its tile.
  void (*attend)(const AttentionSettings& settings, const KeyBlock& block, const QueryTile& tile);
  // Gives the bits that `attend` would have, had it taken the blocks one after the other.
  void (*merge_blocks)(const AttentionSettings& settings, const BlockStates& blocks, float* dst);
  void (*rotate)(const Rotation& rotation, int64_t rows, const float* src, const float* cos,
                 const float* sin, float* dst);
};

}  // namespace primserve
