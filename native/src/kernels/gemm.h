// The GEMM micro-kernels, and the arguments of one tile.
#pragma once

#include "kernels/output.h"

namespace primserve {

// A sum of this many products of 255 and -128 still fits in 32 bits.
constexpr int64_t kMaxInt8Depth = 65536;

// The int8 kernel finds each 4-channel K group of a row at an offset from the row's start, which is
// how a convolution reads its windows in place.
struct KGroups {
  const int32_t* offsets;
  int64_t run;  // this many groups at a time are adjacent
  // The groups outside [begin, end) are padding, and hold the zero point.
  int64_t begin;
  int64_t end;
};

// Block-quantised weights, of either kind that primserve.h describes. A block is one K group.
struct WeightBlocks {
  ps_ggml_type_t ggml_type;
  int bits;
  int size;   // the weights of a block
  int words;  // and its words
  int zero;   // the code of 0
  bool has_offsets;
  // With an int8 source: how many of its values share a scale, and how many are summed as integers.
  int source_block;
  int step;
  bool gated = false;
};

// One call of a GEMM micro-kernel: at most mr rows of C = A B. K consists of `taps` segments, which
// is how a convolution reads its input in place.
struct TileArgs {
  const void** a = nullptr;  // [taps][mr]: where each segment of each row begins
  int rows = 0;
  int taps = 1;
  int64_t kc = 0;            // the K groups in a segment
  const void* b = nullptr;   // panels of [taps * kc][nr] K groups
  int64_t panel_stride = 0;  // in bytes
  int64_t cols = 0;
  bool accumulate = false;  // continue the sums that the output holds
  Output out = {};
  // The weights that will be needed next. Each panel prefetches from this address plus its own
  // offset, moving on by `prefetch_step` bytes for each K group.
  uintptr_t prefetch = 0;
  int64_t prefetch_step = 0;
  // Unless 0, the next tile's rows of A lie this many bytes further on, and its rows of C follow
  // these. Both are then prefetched.
  int64_t next_a = 0;
  KGroups k_groups = {};
  WeightBlocks blocks = {};
};

// No micro-kernel has more rows. Tables of row pointers are sized by it.
constexpr int kMaxMr = 8;

// A micro-kernel, with all that the GEMM driver needs to know of its operands.
struct GemmKernel {
  int mr, nr;            // the rows and columns of its tile
  int kr;                // the values in a K group
  int a_bytes, b_bytes;  // of one K group, in a row of A and in a column of B
  void (*run)(const TileArgs& args);
  WeightBlocks blocks = {};  // of block-quantised weights
};

// One of the two strides is 1.
struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t col_stride;
};

struct GemmKernels {
  GemmKernel f32;
  GemmKernel bf16;  // f32 times bf16
  GemmKernel f16;
  // Does `rounds` of the tile's arithmetic without touching memory. Returns the operations done.
  int64_t (*spin)(int64_t rounds);
  // y = alpha A x + beta y. A zero beta leaves y unread.
  void (*gemv)(Matrix a, int64_t rows, int64_t cols, const float* x, float alpha, float beta,
               float* y);
};

}  // namespace primserve
