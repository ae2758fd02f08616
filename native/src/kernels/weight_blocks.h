// What the two micro-kernels for block-quantised weights share. primserve.h describes the words of
// a block. In a panel, the same word of all its columns lies together, so each lane is one output.
#pragma once

#include "kernels/gemm_blocks.h"
#include "kernels/quantization.h"

namespace primserve::PS_ISA {

// Bytes. At the rate of memory, this covers its latency and that of a miss in the TLB.
constexpr int kPrefetchDistance = 8192;

// Reads the words of neighbouring panels in order, `Vectors` vectors at a time.
template <int kBits, int Vectors>
struct BlockReader {
  // A word's bytes hold this many K groups of four codes.
  static constexpr int kGroupsPerWord = 8 / kBits;
  static constexpr uint32_t kLargestCode = (1 << kBits) - 1;

  PS_INLINE BlockReader(const TileArgs& args, int64_t left)
      : next_panel(args.panel_stride / sizeof(float)),
        words(static_cast<const float*>(args.b) + left / kNr * next_panel) {}

  PS_INLINE void read(Vec (&values)[Vectors]) {
    PS_UNROLL for (int v = 0; v < Vectors; ++v) {
      const float* source = words + v / kTileVectors * next_panel + v % kTileVectors * kLanes;
      if (v * sizeof(Vec) % 64 == 0)
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(source) + kPrefetchDistance));
      values[v] = load(source);
    }
    words += kNr;
  }

  int64_t next_panel;
  const float* words;
};

template <int Value>
struct Int {
  static constexpr int value = Value;
};

template <class Body>
PS_INLINE auto with_bits(const WeightBlocks& blocks, Body body) {
  const int bits = blocks.bits;
  return bits == 4 ? body(Int<4>{}) : bits == 8 ? body(Int<8>{}) : body(Int<2>{});
}

template <int Rows, class Body>
PS_INLINE void with_rows(const TileArgs& args, Body body) {
  if (args.rows == Rows) return body(Int<Rows>{});
  if constexpr (Rows > 1) with_rows<Rows - 1>(args, body);
}

template <int Rows, int Vectors>
PS_INLINE Accumulators<Rows, Vectors> start_sums(const TileArgs& args, int64_t left) {
  Accumulators<Rows, Vectors> sums{kLanes};
  if (args.accumulate) {
    sums.each([&](Vec& x, int row, int col, int) {
      x = load(args.out.data + row * args.out.stride + left + col);
    });
  }
  return sums;
}

// Computes whole panels of the output, from column `left`.
using Tile = void(const TileArgs& args, int64_t left);

// Runs a tile of one panel on the columns from `left` on, and finishes all columns. B's last panel
// is padded, so it is computed whole on the stack, which saves a narrow copy of every tile.
static inline void run_panels(const TileArgs& args, int64_t left, Tile* tile) {
  for (; left + kNr <= args.cols; left += kNr) tile(args, left);
  if (left < args.cols) {
    alignas(Vec) float sums[kMr * kNr] = {};
    const int64_t cols = args.cols - left;
    for (int row = 0; args.accumulate && row < args.rows; ++row) {
      __builtin_memcpy(sums + row * kNr, args.out.data + row * args.out.stride + left,
                       cols * sizeof(float));
    }
    TileArgs last = args;
    last.b = static_cast<const char*>(args.b) + left / kNr * args.panel_stride;
    last.out = {sums, kNr, nullptr, 0, 0};
    tile(last, 0);
    for (int row = 0; row < args.rows; ++row) {
      for_each_vector(cols, [&](int64_t col, int lanes) {
        Accumulators<1, 1> one{lanes, {{load(sums + row * kNr + col)}}};
        one.finish(args.out, row, left + col);
      });
    }
  }
  apply_post_ops(args.out, 0, args.rows, args.cols);
}

}  // namespace primserve::PS_ISA
