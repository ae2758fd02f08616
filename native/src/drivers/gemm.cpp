#include "drivers/gemm.h"

namespace primserve {
namespace {

// A block of B. It and the prefetched next one leave half of a 512 KB L2 for A and C.
constexpr int64_t kBlockFloats = 32 * 1024;

// Cutting a sum costs a round trip through the output, so one panel may outgrow a block this far.
constexpr int64_t kPanelFloats = 48 * 1024;

// Enough strips to repay fetching a block of B, and few enough for tasks to stay small.
constexpr int64_t kMaxStrips = 40;

// With fewer strips than this, waiting for the first block shows, so blocks are half as large.
constexpr int64_t kFewStrips = 8;

// The part of a product that one task computes.
struct Task {
  int64_t batch;
  Range strips;
  Range panels;
};

// A stretch of the sum: some whole taps, or a part of one.
struct Chunk {
  Range taps;
  Range values;
};

class Blocking {
 public:
  Blocking(const Kernels& kernels, int threads, const GemmShape& shape)
      : shape_(shape),
        strips_(shape.strips ? shape.strips->size()
                             : ceil_div(shape.rows, shape.weights == ps_s8 ? kernels.byte_tile_rows
                                                                           : kernels.tile_rows)),
        panels_(ceil_div(shape.cols, kernels.tile_cols)) {
    const int64_t depth = std::max<int64_t>(shape.depth, 1);
    if (!shape.whole_sums) {
      const int64_t deepest = kPanelFloats / kernels.tile_cols;
      value_chunks_ = ceil_div(depth, deepest);
      tap_chunks_ = ceil_div(shape.taps, std::clamp<int64_t>(deepest / depth, 1, kMaxStripTaps));
    }
    const int64_t chunk_depth = ceil_div(shape.taps * depth, chunks());
    const int64_t fitting =
        std::max<int64_t>(1, (strips_ < kFewStrips ? kBlockFloats / 2 : kBlockFloats) /
                                 (chunk_depth * kernels.tile_cols));
    col_blocks_ = ceil_div(panels_, fitting);
    row_blocks_ = ceil_div(strips_, kMaxStrips);

    const double products =
        double(shape.batch * shape.rows * shape.cols) * double(shape.taps * depth);
    threads_ = threads_for_products(threads, products);
    // Cut by rows, each thread reads all the weights, but its activations stay in its own cache
    // from layer to layer. Prefetching hides about half the cost of the weights.
    by_rows_ = shape.taps * depth * shape.cols < 2 * shape.rows * (depth + shape.cols);
    if (threads_ > 1) {
      refine(by_rows_ ? row_blocks_ : col_blocks_, by_rows_ ? strips_ : panels_, 4);
      refine(by_rows_ ? col_blocks_ : row_blocks_, by_rows_ ? panels_ : strips_, 1);
    }
  }

  int threads() const { return threads_; }
  int64_t tasks() const { return shape_.batch * row_blocks_ * col_blocks_; }
  int64_t chunks() const { return tap_chunks_ * value_chunks_; }

  Task task(int64_t index) const {
    const int64_t block = index % (row_blocks_ * col_blocks_);
    const int64_t row = by_rows_ ? block / col_blocks_ : block % row_blocks_;
    const int64_t col = by_rows_ ? block % col_blocks_ : block / row_blocks_;
    return {index / (row_blocks_ * col_blocks_), spread(strips_, row_blocks_, row),
            spread(panels_, col_blocks_, col)};
  }

  // Even strips: a last one of a single row would take nearly as long as a full one.
  Range rows(int64_t strip) const {
    return shape_.strips ? (*shape_.strips)[strip] : split(shape_.rows, strips_, strip);
  }

  Chunk chunk(int64_t index) const {
    return {split(shape_.taps, tap_chunks_, index / value_chunks_),
            split(shape_.depth, value_chunks_, index % value_chunks_)};
  }

 private:
  // Like split, but the larger parts do not all go to the first thread.
  static Range spread(int64_t total, int64_t parts, int64_t index) {
    return {total * index / parts, total * (index + 1) / parts};
  }

  // Cuts finer until each thread has at least `per_thread` tasks, and all have as many.
  void refine(int64_t& blocks, int64_t most, int per_thread) {
    while (blocks < most &&
           (tasks() < threads_ * per_thread || (per_thread > 1 && tasks() % threads_))) {
      ++blocks;
    }
  }

  GemmShape shape_;
  int64_t strips_, panels_;
  int64_t tap_chunks_ = 1, value_chunks_ = 1;
  int64_t row_blocks_, col_blocks_;
  int threads_;
  bool by_rows_;
};

}  // namespace

void gemm(const Kernels& kernels, int threads, const GemmShape& shape,
          const GemmOperands& operands) {
  if (shape.rows == 0 || shape.cols == 0) return;
  const Blocking blocking(kernels, threads, shape);
  const int64_t width = kernels.tile_cols;
  const int64_t panel_stride = std::max(shape.panel_stride, shape.taps * shape.depth * width);
  const int64_t size = shape.weights == ps_bf16 ? 2 : 4;
  const auto multiply = shape.weights == ps_s8     ? kernels.multiply_bytes
                        : shape.weights == ps_bf16 ? kernels.multiply_bf16
                                                   : kernels.multiply;
  const auto block_of_b = [&](const Task& task, const Chunk& chunk) {
    const int64_t depth = chunk.taps.begin * shape.depth + chunk.values.begin;
    return advanced(operands.panels(task.batch), task.panels.begin * panel_stride + depth * width,
                    size);
  };
  parallel_for(blocking.threads(), blocking.tasks(), [&](int64_t index, int thread) {
    const Task task = blocking.task(index);
    const Output whole = operands.output(task.batch);
    const int64_t left = task.panels.begin * width;
    const float* pointers[kMaxStripTaps * kMaxTileRows];
    Strip strip{};
    strip.a = pointers;
    strip.panel_stride = panel_stride;
    strip.cols = std::min(shape.cols, task.panels.end * width) - left;
    for (int64_t c = 0; c < blocking.chunks(); ++c) {
      const Chunk chunk = blocking.chunk(c);
      const bool is_last = c + 1 == blocking.chunks();
      strip.taps = int(chunk.taps.size());
      strip.depth = chunk.values.size();
      strip.b = block_of_b(task, chunk);
      strip.accumulate = c > 0;
      // Weights come from memory, so the strips of this block fetch the next between them.
      const Task next = is_last ? blocking.task(std::min(index + 1, blocking.tasks() - 1)) : task;
      strip.prefetch = uintptr_t(block_of_b(next, blocking.chunk(is_last ? 0 : c + 1)));
      strip.prefetch_step = ceil_div(width * size, task.strips.size());
      for (int64_t s = task.strips.begin; s < task.strips.end; ++s) {
        const Range rows = blocking.rows(s);
        operands.locate(task.batch, rows, chunk.taps, thread, pointers);
        // Only a single tap is ever cut into parts.
        for (int64_t row = 0; row < rows.size(); ++row) pointers[row] += chunk.values.begin;
        strip.rows = int(rows.size());
        if (shape.weights == ps_s8) strip.groups = operands.groups(rows);
        strip.out = {whole.data ? whole.data + rows.begin * whole.stride + left : nullptr,
                     whole.stride, is_last ? whole.epilogue : nullptr, whole.row + rows.begin,
                     whole.col + left};
        multiply(strip);
        strip.prefetch += strip.prefetch_step * strip.taps * strip.depth;
      }
    }
  });
}

}  // namespace primserve
