#include "drivers/streamed.h"

#include <bit>

#include "drivers/gemm.h"

namespace primserve {
namespace {

// A packed block of B leaves most of a 512 KB L2 for A and C.
constexpr int64_t kBlockFloats = 48 * 1024;

// The start of each row of the next strip, from where the CPU's own prefetcher takes over.
constexpr int64_t kRowStart = 64;

// Strips of A that are transposed at once. They span whole cache lines of the source.
constexpr int64_t kTurnedStrips = 8;

// A small result leaves the threads too little to share, so its sum is cut into slabs, each with a
// result of its own. Together those fit L2, and each sums enough chunks to repay adding them up.
constexpr int64_t kPartialFloats = 128 * 1024, kMaxSlabs = 16, kChunksPerSlab = 4;

// Rows that lie a page apart share one set of the cache, so only a few are read at a time.
void transpose(const Kernels& kernels, const float* src, int64_t src_stride, float* dst,
               int64_t dst_stride, int64_t rows, int64_t cols) {
  constexpr int64_t kRows = 4;
  for (int64_t row = 0; row < rows; row += kRows) {
    for (int64_t next = row + kRowsAhead; next < std::min(rows, row + kRowsAhead + kRows); ++next)
      prefetch_row(src + next * src_stride, cols);
    kernels.transpose(src + row * src_stride, src_stride, dst + row, dst_stride,
                      std::min(kRows, rows - row), cols);
  }
}

class PlainOperands final : public StreamedOperands {
 public:
  PlainOperands(const Kernels& kernels, Matrix a, Matrix b) : kernels_(kernels), a_(a), b_(b) {}

  Matrix a(int64_t) const override { return a_; }

  void pack(int64_t, Range rows, Range cols, const Panels& panels) const override {
    if (b_.col_stride == 1) {
      for (int64_t row = 0; row < rows.size(); ++row) {
        if (row + kRowsAhead < rows.size())
          prefetch_row(b_.at(rows.begin + row + kRowsAhead, cols.begin), cols.size());
        panels.put(row, 0, b_.at(rows.begin + row, cols.begin), cols.size());
      }
      return;
    }
    float* panel = panels.data;
    for (int64_t col = cols.begin; col < cols.end; col += panels.width, panel += panels.stride) {
      transpose(kernels_, b_.at(rows.begin, col), b_.col_stride, panel, panels.width,
                std::min(panels.width, cols.end - col), rows.size());
    }
  }

 private:
  const Kernels& kernels_;
  Matrix a_, b_;
};

}  // namespace

Epilogue Result::epilogue(bool is_first) const {
  Epilogue e = {};
  e.scale = alpha;
  e.addend_scale = is_first ? beta : 1;
  e.addend = e.addend_scale == 0 ? nullptr : data;
  e.addend_stride = stride;
  return e;
}

StreamedProduct::StreamedProduct(const Kernels& kernels, int threads, ProductSize size)
    : kernels_(&kernels),
      size_(size),
      strips_(ceil_div(size.rows, kernels.tile_rows)),
      panels_(ceil_div(size.cols, kernels.tile_cols)),
      chunks_(std::max<int64_t>(1, ceil_div(size.depth, kStreamedDepth))) {
  const int64_t results = std::max<int64_t>(1, result_floats());
  slabs_ = std::bit_floor(uint64_t(std::clamp<int64_t>(
      std::min(chunks_ / kChunksPerSlab, kPartialFloats / results), 1, kMaxSlabs)));
  chunks_ = round_up(chunks_, slabs_);
  const int64_t depth = ceil_div(size.depth, chunks_), width = kernels.tile_cols;
  line_ = spaced(depth);
  panel_stride_ = spaced(depth * width);
  col_blocks_ =
      std::max<int64_t>(1, ceil_div(panels_, kBlockFloats / std::max(depth * width, width)));
  threads_ = threads_for_products(threads, double(results) * double(size.depth));
  if (col_blocks_ > 1 && size.batch * slabs_ == 1)
    col_blocks_ = std::min(panels_, round_up(col_blocks_, threads_));
  // The longer side is cut, since tasks that share rows or columns each fetch them.
  const auto tasks = [&] { return size.batch * slabs_ * row_blocks_ * col_blocks_; };
  while (tasks() % threads_ && tasks() < threads_ * kTasksPerThread) {
    const bool can_cut_rows = row_blocks_ < strips_, can_cut_cols = col_blocks_ < panels_;
    if (!can_cut_rows && !can_cut_cols) break;
    const bool is_tall = size.rows / row_blocks_ > size.cols / col_blocks_;
    ++(can_cut_rows && (is_tall || !can_cut_cols) ? row_blocks_ : col_blocks_);
  }
  block_floats_ = ceil_div(panels_, col_blocks_) * panel_stride_;
  own_floats_ = block_floats_ + kTurnedStrips * kernels.tile_rows * line_;
}

void StreamedProduct::run(Matrix a, Matrix b, const Result& c, float* scratch) const {
  const auto turned = [](Matrix m) { return Matrix{m.data, m.col_stride, m.row_stride}; };
  if (size_.depth > 0 && size_.rows == 1 && a.col_stride == 1)
    return multiply_vector(*kernels_, threads_, turned(b), size_.cols, size_.depth, a.data, c);
  if (size_.depth > 0 && size_.cols == 1 && b.row_stride == 1 && c.stride == 1)
    return multiply_vector(*kernels_, threads_, a, size_.rows, size_.depth, b.data, c);
  run(PlainOperands(*kernels_, a, b), c, scratch);
}

void StreamedProduct::run(const StreamedOperands& operands, const Result& c, float* scratch) const {
  if (result_floats() == 0) return;
  float* partial = scratch + threads_ * own_floats_;
  const int64_t blocks = row_blocks_ * col_blocks_;
  parallel_for(threads_, slabs_ * size_.batch * blocks, [&](int64_t task, int thread) {
    const int64_t slab = task / blocks / size_.batch, batch = task / blocks % size_.batch;
    Result own = slabs_ > 1 ? Result{partial + slab * result_floats(), size_.cols} : c;
    own.data += batch * size_.rows * own.stride;
    run_task(operands, batch, split(chunks_, slabs_, slab),
             split(strips_, row_blocks_, task % blocks / col_blocks_),
             split(panels_, col_blocks_, task % col_blocks_), own, scratch + thread * own_floats_);
  });
  if (slabs_ > 1) add_slabs(partial, c);
}

void StreamedProduct::run_task(const StreamedOperands& operands, int64_t batch, Range chunks,
                               Range strips, Range panels, const Result& c, float* own) const {
  const int64_t width = kernels_->tile_cols, height = kernels_->tile_rows;
  const Range cols{panels.begin * width, std::min(size_.cols, panels.end * width)};
  const int64_t bottom = std::min(size_.rows, strips.end * height);
  const Matrix a = operands.a(batch);
  float* turned = own + block_floats_;
  const float* pointers[kMaxTileRows] = {};
  Strip strip{};
  strip.a = pointers;
  strip.taps = 1;
  strip.b = own;
  strip.panel_stride = panel_stride_;
  strip.cols = cols.size();
  strip.prefetch = uintptr_t(own);
  for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
    const Range depth = split(size_.depth, chunks_, chunk);
    const Epilogue epilogue = c.epilogue(chunk == chunks.begin);
    strip.depth = depth.size();
    if (strip.depth) operands.pack(batch, depth, cols, {own, panel_stride_, width});
    for (int64_t top = strips.begin * height; top < bottom; top += kTurnedStrips * height) {
      const int64_t rows = std::min(kTurnedStrips * height, bottom - top);
      Matrix lines{turned, line_, 1};
      if (strip.depth && a.col_stride == 1) {
        lines = {a.at(top, depth.begin), a.row_stride, 1};
      } else if (strip.depth) {
        transpose(*kernels_, a.at(top, depth.begin), a.col_stride, turned, line_, strip.depth,
                  rows);
      }
      for (int64_t s = 0, count = ceil_div(rows, height); s < count; ++s) {
        const Range part = split(rows, count, s);
        strip.rows = int(part.size());
        for (int row = 0; row < strip.rows; ++row) pointers[row] = lines.at(part.begin + row, 0);
        const int64_t row = top + part.begin;
        strip.out = {c.data + row * c.stride + cols.begin, c.stride, &epilogue, row, cols.begin};
        if (a.col_stride == 1 && strip.depth) {
          for (int64_t next = top + part.end; next < std::min(bottom, top + part.end + height);
               ++next)
            prefetch_row(a.at(next, depth.begin), std::min(strip.depth, kRowStart));
        }
        kernels_->multiply(strip);
      }
    }
  }
}

void StreamedProduct::add_slabs(const float* partial, const Result& c) const {
  const Epilogue epilogue = c.epilogue(true);
  parallel_ranges(threads_, size_.batch * size_.rows, slabs_ * size_.cols, [&](Range rows, int) {
    Tap taps[kMaxSlabs];
    for (int64_t slab = 0; slab < slabs_; ++slab)
      taps[slab] = {partial + slab * result_floats() + rows.begin * size_.cols, nullptr};
    kernels_->pool_sum({taps,
                        slabs_,
                        size_.cols,
                        rows.size(),
                        size_.cols,
                        {c.data + rows.begin * c.stride, c.stride, &epilogue, rows.begin, 0}});
  });
}

}  // namespace primserve
