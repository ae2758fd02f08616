// The GEMM driver: it cuts C = A B into blocks that fit the caches, and shares them among threads.
// A is read in place through row pointers, and B is packed in panels of nr columns. Types are the
// micro-kernel's business, so strides of A and B are in bytes.
#pragma once

#include <optional>
#include <span>

#include "kernels/kernels.h"
#include "platform/thread_pool.h"

namespace primserve {

// Bounds the table of row pointers, which lives on the stack.
constexpr int kMaxTileTaps = 64;

struct GemmShape {
  int64_t batch;
  int64_t m;
  int64_t n;
  int64_t taps;              // K has this many segments
  int64_t k;                 // of this many K groups
  bool whole_k = false;      // K may not be cut, since the output cannot hold partial sums
  int64_t panel_stride = 0;  // if the panels have gaps between them
  // If given: the only rows to compute, at most mr at a time.
  std::optional<std::span<const Range>> row_tiles = {};
};

// One GEMM of a batch.
struct GemmOperands {
  const void* a;
  int64_t lda;
  const void* b;
  Output c;
  KGroups k_groups = {};
};

inline const void* plus_bytes(const void* pointer, int64_t bytes) {
  return static_cast<const std::byte*>(pointer) + bytes;
}

// The part of an output from a row and a column on.
inline Output from(const Output& out, int64_t row, int64_t col) {
  return {out.data ? out.data + row * out.stride + col : nullptr, out.stride, out.epilogue,
          out.row + row, out.col + col};
}

// An odd number of cache lines. Rows a power of two apart would all fall in one set of the cache.
constexpr int64_t spaced(int64_t floats) { return round_up(floats, 32) + 16; }

// For an A that is not a strided matrix: fills in tile.a for these rows and taps. It may also
// narrow tile.k_groups.
using LocateRows =
    FunctionRef<void(const void* a, Range rows, Range taps, int thread, TileArgs& tile)>;

// Each sum runs in order whatever the blocks, so the results do not depend on `threads`.
void gemm(const GemmKernel& kernel, int threads, const GemmShape& shape,
          FunctionRef<GemmOperands(int64_t batch)> operands, std::optional<LocateRows> locate = {});

// For callers that make their own blocks: `rows` of A times the block of B that `tile` describes,
// on this thread. The calls of the micro-kernel share tile.prefetch_step among them.
void gemm_block(const GemmKernel& kernel, const TileArgs& tile, const void* a, int64_t lda,
                int rows);

}  // namespace primserve
