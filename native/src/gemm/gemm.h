// The GEMM driver: it cuts C = A B into blocks that fit the caches, and shares them among threads.
// A is read in place through row pointers, and B is packed in panels of nr columns. Types are the
// micro-kernel's business, so strides of A and B are in bytes.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "kernels/gemm.h"
#include "platform/thread_pool.h"

namespace primserve {

// Bounds the table of row pointers, which lives on the stack.
constexpr int kMaxTileTaps = 64;

// For a B that is expanded to f32 once for all the row tiles of a task, in memory of its thread.
struct Unpacking {
  // The floats that one thread needs, for a K of `k` values.
  static int64_t scratch_size(const Kernels& kernels, int64_t k);

  const Kernels& kernels;
  FunctionRef<float*(int thread)> scratch;
};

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
  const Unpacking* unpacking = nullptr;
};

// One GEMM of a batch.
struct GemmOperands {
  const void* a;
  int64_t lda;  // with LocateRows, a hint for prefetching, or 0
  const void* b;
  Output c;
  KGroups k_groups = {};
};

constexpr int64_t kFloatBytes = sizeof(float);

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

inline void strided_rows(const void* a, int64_t lda, Range rows, const void** pointers) {
  for (int64_t row = rows.begin; row < rows.end; ++row) *pointers++ = plus_bytes(a, row * lda);
}

// The one walk over a micro-kernel: `count` row tiles on one block of B. next() fills in tile.a,
// and returns the rows. The tiles share tile.prefetch_step among them. That field, `prefetch` and
// `out` are changed in place, since copying the arguments would cost Winograd's short GEMMs 5%.
template <class Next>
void run_tiles(const GemmKernel& kernel, TileArgs& tile, int count, Next next) {
  tile.prefetch_step = (int(tile.prefetch_step) + count - 1) / count;
  for (int64_t top = 0; count > 0; --count) {
    const Range rows = next();
    tile.rows = int(rows.size());
    const int64_t down = rows.begin - std::exchange(top, rows.begin);
    tile.out.row += down;
    if (tile.out.data) tile.out.data += down * tile.out.stride;
    kernel.run(tile);
    tile.prefetch += tile.prefetch_step * tile.taps * tile.kc;
  }
}

// For callers that make their own blocks: `rows` of a strided A times the block of B that `tile`
// describes, on this thread.
inline void gemm_block(const GemmKernel& kernel, TileArgs& tile, const void* a, int64_t lda,
                       int rows) {
  const void* pointers[kMaxMr];
  int left = (rows + kernel.mr - 1) / kernel.mr, top = 0;
  tile.a = pointers;
  run_tiles(kernel, tile, left, [&] {
    const Range part{top, top += (rows - top) / left--};
    strided_rows(a, lda, part, pointers);
    return part;
  });
  tile.a = nullptr;
}

}  // namespace primserve
