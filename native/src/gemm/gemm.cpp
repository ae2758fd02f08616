#include "gemm/gemm.h"

#include "kernels/gemm_blocks.h"
#include "platform/topology.h"

namespace primserve {
namespace {

// Enough row tiles to repay fetching a block of B, and few enough for tasks to stay small.
constexpr int64_t kMaxRowTiles = 40;
// With fewer row tiles than this, waiting for the first block shows, so blocks are half as large.
constexpr int64_t kFewRowTiles = 8;

// A block of B and the prefetched next one leave half of L2 for A and C.
int64_t block_bytes() { return l2_bytes() / 4; }

// The part of a GEMM that one task computes.
struct Task {
  int64_t batch;
  Range row_tiles;
  Range panels;
};

// A block of K: some whole taps, or a part of one.
struct KBlock {
  Range taps;
  Range groups;
};

class Blocking {
 public:
  Blocking(const GemmKernel& kernel, int threads, const GemmShape& shape)
      : shape_(shape),
        row_tiles_(shape.row_tiles ? shape.row_tiles->size() : ceil_div(shape.m, kernel.mr)),
        panels_(ceil_div(shape.n, kernel.nr)) {
    const int64_t b_bytes = shape.unpacking ? kernel.kr * kFloatBytes : kernel.b_bytes;
    // Cutting K costs a round trip through the output, so a single panel may be half as large
    // again.
    const int64_t block_groups = std::max<int64_t>(1, block_bytes() / (kernel.nr * b_bytes)),
                  longest = block_groups * 3 / 2;
    const int64_t k = std::max<int64_t>(shape.k, 1);
    if (!shape.whole_k) {
      blocks_per_tap_ = ceil_div(k, longest);
      tap_blocks_ = ceil_div(shape.taps, std::clamp<int64_t>(longest / k, 1, kMaxTileTaps));
    }
    const int64_t kc = ceil_div(shape.taps * k, k_blocks());
    col_blocks_ = ceil_div(
        panels_, std::max<int64_t>(1, block_groups / (row_tiles_ < kFewRowTiles ? 2 : 1) / kc));
    row_blocks_ = ceil_div(row_tiles_, kMaxRowTiles);
    const int64_t depth = shape.taps * k * std::max(1, kernel.blocks.size);
    threads_ = threads_for_macs(threads, double(shape.batch * shape.m * shape.n) * double(depth));
    // Cut by rows, each thread reads all the weights, but its activations stay in its own cache
    // from layer to layer. Prefetching hides about half the cost of the weights, but not that of
    // unpacking them.
    by_rows_ = !shape.unpacking && shape.taps * k * shape.n < 2 * shape.m * (k + shape.n);
    int64_t &first = by_rows_ ? row_blocks_ : col_blocks_,
            &second = by_rows_ ? col_blocks_ : row_blocks_;
    first = even_parts(threads_, shape.batch * second, first, by_rows_ ? row_tiles_ : panels_,
                       kTasksPerThread / 2);
    if (tasks() < threads_)
      second = even_parts(threads_, shape.batch * first, second, by_rows_ ? panels_ : row_tiles_);
  }

  int threads() const { return threads_; }
  int64_t tasks() const { return shape_.batch * row_blocks_ * col_blocks_; }
  int64_t k_blocks() const { return tap_blocks_ * blocks_per_tap_; }

  Task task(int64_t index) const {
    const int64_t block = index % (row_blocks_ * col_blocks_);
    const int64_t row = by_rows_ ? block / col_blocks_ : block % row_blocks_;
    const int64_t col = by_rows_ ? block % col_blocks_ : block / row_blocks_;
    return {index / (row_blocks_ * col_blocks_), spread(row_tiles_, row_blocks_, row),
            spread(panels_, col_blocks_, col)};
  }

  // Tiles are of even height, since a last one of a single row would take nearly as long as a full
  // one.
  Range rows(int64_t tile) const {
    return shape_.row_tiles ? (*shape_.row_tiles)[tile] : split(shape_.m, row_tiles_, tile);
  }

  KBlock k_block(int64_t index) const {
    return {split(shape_.taps, tap_blocks_, index / blocks_per_tap_),
            split(shape_.k, blocks_per_tap_, index % blocks_per_tap_)};
  }

 private:
  // Like split, but the larger parts do not all go to the first thread.
  static Range spread(int64_t total, int64_t parts, int64_t index) {
    return {total * index / parts, total * (index + 1) / parts};
  }

  GemmShape shape_;
  int64_t row_tiles_, panels_;
  int64_t tap_blocks_ = 1, blocks_per_tap_ = 1;
  int64_t row_blocks_, col_blocks_;
  int threads_;
  bool by_rows_;
};

// Replaces the tile's B by its f32 values.
void unpack(const Unpacking& unpacking, int thread, TileArgs& tile) {
  float* const panels = unpacking.scratch(thread);
  unpacking.kernels.blocks->unpack(tile, panels);
  tile.b = panels;
  tile.kc *= tile.blocks.size;
  tile.panel_stride = tile.kc * unpacking.kernels.gemm->f32.nr * kFloatBytes;
  tile.prefetch = uintptr_t(panels);
  tile.prefetch_step = 0;
}

}  // namespace

int64_t Unpacking::scratch_size(const Kernels& kernels, int64_t k) {
  return std::max(block_bytes() / kFloatBytes, k * kernels.gemm->f32.nr);
}

void gemm(const GemmKernel& kernel, int threads, const GemmShape& shape,
          FunctionRef<GemmOperands(int64_t batch)> operands, std::optional<LocateRows> locate) {
  if (shape.m == 0 || shape.n == 0) return;
  const Blocking blocking(kernel, threads, shape);
  const GemmKernel& runs = shape.unpacking ? shape.unpacking->kernels.gemm->f32 : kernel;
  const int64_t group_bytes = kernel.nr * kernel.b_bytes;
  const int64_t panel_stride = std::max(shape.panel_stride, shape.taps * shape.k * group_bytes);
  const auto block_of = [&](const void* b, const Task& task, const KBlock& k) {
    return plus_bytes(b, task.panels.begin * panel_stride +
                             (k.taps.begin * shape.k + k.groups.begin) * group_bytes);
  };
  parallel_for(blocking.threads(), blocking.tasks(), [&](int64_t index, int thread) {
    const Task task = blocking.task(index);
    const GemmOperands own = operands(task.batch);
    const int64_t left = task.panels.begin * kernel.nr;
    const void* pointers[kMaxTileTaps * kMaxMr];
    for (int64_t i = 0; i < blocking.k_blocks(); ++i) {
      const KBlock k = blocking.k_block(i);
      const bool is_last = i + 1 == blocking.k_blocks();
      // Weights come from memory, so the tiles of this block prefetch the next between them.
      const Task next = is_last ? blocking.task(std::min(index + 1, blocking.tasks() - 1)) : task;
      const void* next_b = next.batch == task.batch ? own.b : operands(next.batch).b;
      TileArgs tile{
          .a = pointers,
          .taps = int(k.taps.size()),
          .kc = k.groups.size(),
          .b = block_of(own.b, task, k),
          .panel_stride = panel_stride,
          .cols = std::min(shape.n, task.panels.end * kernel.nr) - left,
          .accumulate = i > 0,
          .out = from(own.c, 0, left),
          .prefetch = uintptr_t(block_of(next_b, next, blocking.k_block(is_last ? 0 : i + 1))),
          .prefetch_step = group_bytes,
          .k_groups = own.k_groups,
          .blocks = kernel.blocks};
      if (shape.unpacking) unpack(*shape.unpacking, thread, tile);
      if (!is_last) tile.out.epilogue = nullptr;
      int64_t row_tile = task.row_tiles.begin;
      run_tiles(runs, tile, int(task.row_tiles.size()), [&] {
        const Range rows = blocking.rows(row_tile++);
        locate ? (*locate)(own.a, rows, k.taps, thread, tile)
               : strided_rows(own.a, own.lda, rows, pointers);
        // Only a block of a single tap begins within it.
        for (int row = 0; k.groups.begin && row < rows.size(); ++row)
          pointers[row] = plus_bytes(pointers[row], k.groups.begin * kernel.a_bytes);
        return rows;
      });
    }
  });
}

}  // namespace primserve
