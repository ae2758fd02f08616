#include "gemm/gemm.h"

#include "kernels/gemm_blocks.h"
#include "platform/team.h"
#include "platform/topology.h"

namespace primserve {
namespace {

// Enough row tiles to repay fetching a block of B, and few enough for tasks to stay small.
constexpr int64_t kMaxRowTiles = 40;
// With fewer row tiles than this, waiting for the first block shows, so blocks are half as large.
constexpr int64_t kFewRowTiles = 8;
// What it costs to expand one block-quantised weight to f32, in multiply-adds.
constexpr double kMacsPerUnpacked = 16;
// Weights come from memory no faster than this, so a thread with few rows waits for them.
constexpr double kMacsPerStreamedByte = 8;
// With enough rows, prefetching hides all but this much for each thread that shares the memory's
// bandwidth. It was measured on two cores.
constexpr double kMacsPerPrefetchedByte = 0.125;
// About half a microsecond, of which taking the task and setting it up are a tenth.
constexpr double kMacsPerTask = 65536;

// With fewer, A and C are small, and what the last tile would fetch in vain is much of the whole.
constexpr int64_t kRowTilesToLookAhead = 4;
// The CPU follows longer rows by itself. They are also often a multiple of 4 KiB apart, and then
// two tiles' rows overflow one set of L1, which is where Zen 3 puts every prefetched line.
constexpr int64_t kLongestRowToLookAhead = 256;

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
    const int64_t block_panels =
        std::max<int64_t>(1, block_groups / (row_tiles_ < kFewRowTiles ? 2 : 1) / kc);
    const double macs = double(shape.batch * shape.m * shape.n) * double(depth(kernel));
    threads_ = runnable_threads(threads_for_macs(threads, macs));
    if (threads_ > 1 && row_tiles_ > 0) share_out(kernel);

    const Grid cell{ceil_div(row_tiles_, cells_.rows), ceil_div(panels_, cells_.cols)};
    blocks_ = {ceil_div(cell.rows, kMaxRowTiles), ceil_div(cell.cols, block_panels)};
    by_rows_ = !shape.unpacking && shape.taps * k * shape.n < 2 * shape.m * (k + shape.n);
    if (threads_ == 1 || row_tiles_ == 0) return;
    // A few tasks for each thread let the others make up for one that is late or missing.
    const double tasks = std::min<double>(threads_ * kTasksPerThread / 2, macs / kMacsPerTask);
    const int64_t wanted = ceil_div(int64_t(tasks), shape.batch * cells_.size());
    const auto refine = [&](int64_t& parts, int64_t others, int64_t most) {
      parts = std::max(parts, std::min(most, ceil_div(wanted, others)));
    };
    by_rows_ ? refine(blocks_.rows, blocks_.cols, cell.rows)
             : refine(blocks_.cols, blocks_.rows, cell.cols);
    // Not where each block of rows would unpack its weights again.
    if (blocks_.size() == 1 && !shape.unpacking)
      refine(blocks_.rows, 1, std::min<int64_t>(cell.rows, 2));
  }

  int threads() const { return threads_; }
  int64_t tasks() const { return shape_.batch * cells_.size() * blocks_.size(); }
  int64_t k_blocks() const { return tap_blocks_ * blocks_per_tap_; }

  // A cell's tasks are neighbours, so they go to one thread. Those of a small cell may be empty.
  Task task(int64_t index) const {
    const int64_t block = index % blocks_.size(), cell = index / blocks_.size() % cells_.size();
    const int64_t row = by_rows_ ? block / blocks_.cols : block % blocks_.rows;
    const int64_t col = by_rows_ ? block % blocks_.cols : block / blocks_.rows;
    return {index / (blocks_.size() * cells_.size()),
            spread(row_tiles_, cells_.rows * blocks_.rows, cell / cells_.cols * blocks_.rows + row),
            spread(panels_, cells_.cols * blocks_.cols, cell % cells_.cols * blocks_.cols + col)};
  }

  // Tiles are of even height, since a last one of a single row would take nearly as long as a full
  // one.
  Range rows(int64_t tile) const {
    if (shape_.row_tiles) return (*shape_.row_tiles)[tile];
    return {shape_.m * tile / row_tiles_, shape_.m * (tile + 1) / row_tiles_};
  }

  KBlock k_block(int64_t index) const {
    return {split(shape_.taps, tap_blocks_, index / blocks_per_tap_),
            split(shape_.k, blocks_per_tap_, index % blocks_per_tap_)};
  }

 private:
  int64_t depth(const GemmKernel& kernel) const {
    return shape_.taps * std::max<int64_t>(shape_.k, 1) * std::max(1, kernel.blocks.size);
  }

  // Cuts each GEMM of the batch into a cell for each of its threads. Cut by rows alone, a thread
  // reads all the weights, but its activations stay in its own cache from layer to layer.
  void share_out(const GemmKernel& kernel) {
    // Four products of bytes take as long as one of floats.
    const double k = double(depth(kernel)) / (kernel.blocks.source_block ? 4 : 1);
    const double b_bytes = double(shape_.taps * shape_.k * kernel.b_bytes),
                 b_cost = shape_.unpacking ? k * kMacsPerUnpacked
                                           : b_bytes * kMacsPerPrefetchedByte * threads_;
    const auto cost = [&](Grid grid) {
      const double rows = double(shape_.row_tiles ? ceil_div(row_tiles_, grid.rows) * kernel.mr
                                                  : ceil_div(shape_.m, grid.rows)),
                   cols = double(ceil_div(panels_, grid.cols) * kernel.nr);
      // A byte from another core costs about a multiply-add. The next layer has to fetch C.
      const double a_and_c = double(shape_.k * kernel.a_bytes) + 2 * cols * kFloatBytes;
      return cols * (std::max(rows * k, b_bytes * kMacsPerStreamedByte) + b_cost) +
             (grid.cols > 1 ? rows * a_and_c : 0);
    };
    const Grid most{row_tiles_, panels_};
    const int64_t threads =
        shape_.batch == 1 ? threads_ : few_parts(threads_, shape_.batch, 1, most.size());
    cells_ = cheapest_grid(threads, most, cost);
    threads_ = int(std::min<int64_t>(threads_, shape_.batch * cells_.size()));
    // With as many tiles in each cell, their rows differ by one at most.
    if (!shape_.row_tiles) row_tiles_ = round_up(row_tiles_, cells_.rows);
  }

  GemmShape shape_;
  int64_t row_tiles_, panels_;
  int64_t tap_blocks_ = 1, blocks_per_tap_ = 1;
  Grid cells_{1, 1};  // of one GEMM
  Grid blocks_;       // of one cell, each of which is a task
  int threads_;
  bool by_rows_;  // whether neighbouring tasks share their rows, and not their weights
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
    if (task.row_tiles.size() == 0 || task.panels.size() == 0) return;
    const GemmOperands own = operands(task.batch);
    const int64_t left = task.panels.begin * kernel.nr;
    const void* pointers[kMaxTileTaps * kMaxMr];
    for (int64_t i = 0; i < blocking.k_blocks(); ++i) {
      const KBlock k = blocking.k_block(i);
      const bool is_last = i + 1 == blocking.k_blocks();
      // Weights come from memory, so the tiles of this block prefetch the next between them.
      const Task next = is_last ? blocking.task(std::min(index + 1, blocking.tasks() - 1)) : task;
      const void* next_b = next.batch == task.batch ? own.b : operands(next.batch).b;
      const bool looks_ahead = task.row_tiles.size() >= kRowTilesToLookAhead &&
                               k.groups.size() <= kLongestRowToLookAhead;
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
          .next_a = looks_ahead ? own.lda * kernel.mr : 0,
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
