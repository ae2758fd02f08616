#include "gemm/sgemm.h"

#include <bit>

#include "gemm/gemm.h"
#include "kernels/gemm.h"
#include "kernels/transpose.h"
#include "platform/topology.h"

namespace primserve {
namespace {

// This much of each row of the next tile is prefetched. The CPU's own prefetcher takes over from
// there.
constexpr int64_t kRowStart = 64;
// Row tiles of A that are transposed at once. They span whole cache lines of the source.
constexpr int64_t kPackedTiles = 8;
// Split-K: a small C leaves the threads too little to share, so parts of K get a C of their own.
// Together those stay in the cache, and each sums enough K blocks to repay adding them up. These
// decide the order of the sum, and so are the same on every CPU.
constexpr int64_t kPartialFloats = 128 * 1024, kMaxSplits = 16, kBlocksPerSplit = 4;

// Rows that lie a page apart share one set of the cache, so only a few are read at a time.
void transpose(const Kernels& kernels, const float* src, int64_t src_stride, float* dst,
               int64_t dst_stride, int64_t rows, int64_t cols) {
  constexpr int64_t kRows = 4;
  for (int64_t row = 0; row < rows; row += kRows) {
    for (int64_t next = row + kRowsAhead; next < std::min(rows, row + kRowsAhead + kRows); ++next)
      prefetch_row(src + next * src_stride, cols);
    kernels.copy->transpose(src + row * src_stride, src_stride, dst + row, dst_stride,
                            std::min(kRows, rows - row), cols);
  }
}

}  // namespace

Epilogue ScaledOutput::epilogue(bool is_first) const {
  Epilogue e = {};
  e.scale = alpha;
  e.addend_scale = is_first ? beta : 1;
  e.addend = e.addend_scale == 0 ? nullptr : data;
  e.addend_stride = stride;
  return e;
}

Sgemm::Sgemm(ScratchLayout& layout, const Kernels& kernels, int threads, int64_t m, int64_t n,
             int64_t k, int64_t batch)
    : kernels_(&kernels),
      m_(m),
      n_(n),
      k_(k),
      batch_(batch),
      threads_(threads_for_macs(threads, double(batch * m * n) * double(k))),
      row_tiles_(ceil_div(m, kernels.gemm->f32.mr)),
      panels_(ceil_div(n, kernels.gemm->f32.nr)),
      k_blocks_(std::max<int64_t>(1, ceil_div(k, kSgemmKc))) {
  const int64_t results = std::max<int64_t>(1, batch * m * n), nr = kernels.gemm->f32.nr;
  splits_ = std::bit_floor(uint64_t(std::clamp<int64_t>(
      std::min(k_blocks_ / kBlocksPerSplit, kPartialFloats / results), 1, kMaxSplits)));
  k_blocks_ = round_up(k_blocks_, splits_);
  const int64_t kc = ceil_div(k, k_blocks_), gemms = batch * splits_;
  lda_ = spaced(kc);
  panel_stride_ = spaced(kc * nr);

  // A packed block of B leaves most of L2 for A and C.
  const int64_t block_floats = l2_bytes() * 3 / 8 / sizeof(float);
  col_blocks_ = std::max<int64_t>(1, ceil_div(panels_, block_floats / std::max(kc * nr, nr)));
  // The longer side is cut first, since tasks that share rows or columns each fetch them.
  if (col_blocks_ > 1 || n >= m) col_blocks_ = few_parts(threads_, gemms, col_blocks_, panels_);
  row_blocks_ = few_parts(threads_, gemms * col_blocks_, 1, row_tiles_);
  col_blocks_ = few_parts(threads_, gemms * row_blocks_, col_blocks_, panels_);

  packed_a_ = {layout, threads_, kPackedTiles * kernels.gemm->f32.mr * lda_};
  packed_b_ = {layout, threads_, ceil_div(panels_, col_blocks_) * panel_stride_};
  partials_ = layout.reserve_scratch(splits_ > 1 ? splits_ * results : 0);
}

void Sgemm::gemv(Matrix a, int64_t rows, const float* x, const ScaledOutput& y) const {
  // One long range for each thread, in whole cache lines of y.
  const int64_t line = kAlignment / sizeof(float), lines = ceil_div(rows, line),
                parts = even_parts(threads_, 1, 1, lines);
  parallel_for(threads_, parts, [&](int64_t task, int) {
    const Range part = split(lines, parts, task);
    const int64_t top = part.begin * line;
    kernels_->gemm->gemv({at(a, top, 0), a.row_stride, a.col_stride},
                         std::min(rows, part.end * line) - top, k_, x, y.alpha, y.beta,
                         y.data + top);
  });
}

void Sgemm::run(const Scratch& memory, Matrix a, Matrix b, const ScaledOutput& c) const {
  if (k_ > 0 && m_ == 1 && a.col_stride == 1)
    return gemv({b.data, b.col_stride, b.row_stride}, n_, a.data, c);
  if (k_ > 0 && n_ == 1 && b.row_stride == 1 && c.stride == 1) return gemv(a, m_, b.data, c);
  const auto pack_b = [&](int64_t, Range rows, Range cols, const Panels& panels) {
    for (int64_t row = 0; b.col_stride == 1 && row < rows.size(); ++row) {
      if (row + kRowsAhead < rows.size())
        prefetch_row(at(b, rows.begin + row + kRowsAhead, cols.begin), cols.size());
      panels.put(row, 0, at(b, rows.begin + row, cols.begin), cols.size());
    }
    float* panel = panels.data;
    for (int64_t col = cols.begin; b.col_stride != 1 && col < cols.end;
         col += panels.width, panel += panels.stride) {
      transpose(*kernels_, at(b, rows.begin, col), b.col_stride, panel, panels.width,
                std::min(panels.width, cols.end - col), rows.size());
    }
  };
  run(memory, a, PackB(pack_b), c);
}

void Sgemm::run(const Scratch& memory, Matrix a, PackB pack_b, const ScaledOutput& c) const {
  const int64_t results = batch_ * m_ * n_, blocks = row_blocks_ * col_blocks_;
  const int64_t mr = kernels_->gemm->f32.mr, nr = kernels_->gemm->f32.nr;
  if (results == 0) return;
  float* const partials = memory.scratch(partials_);
  parallel_for(threads_, splits_ * batch_ * blocks, [&](int64_t task, int thread) {
    const int64_t part = task / blocks / batch_, batch = task / blocks % batch_;
    const Range tiles = split(row_tiles_, row_blocks_, task % blocks / col_blocks_),
                panels = split(panels_, col_blocks_, task % col_blocks_);
    const Range rows{batch * m_ + tiles.begin * mr, batch * m_ + std::min(m_, tiles.end * mr)},
        cols{panels.begin * nr, std::min(n_, panels.end * nr)};
    const ScaledOutput own = splits_ > 1 ? ScaledOutput{partials + part * results, n_} : c;
    float* const packed_b = packed_b_.of(memory, thread);
    const Range k_blocks = split(k_blocks_, splits_, part);
    for (int64_t block = k_blocks.begin; block < k_blocks.end; ++block) {
      const Range k = split(k_, k_blocks_, block);
      const Epilogue epilogue = own.epilogue(block == k_blocks.begin);
      if (k.size()) pack_b(batch, k, cols, {packed_b, panel_stride_, nr});
      const TileArgs tile{.kc = k.size(),
                          .b = packed_b,
                          .panel_stride = panel_stride_ * kFloatBytes,
                          .cols = cols.size(),
                          .out = from({own.data, own.stride, &epilogue, 0, 0}, 0, cols.begin),
                          .prefetch = uintptr_t(packed_b)};
      run_block(a, rows, k, tile, packed_a_.of(memory, thread));
    }
  });
  if (splits_ == 1) return;
  float ones[kMaxSplits];
  std::ranges::fill(ones, 1.f);
  parallel_ranges(threads_, batch_ * m_, splits_ * n_, [&](Range rows, int) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      kernels_->gemm->gemv({partials + row * n_, 1, results}, n_, splits_, ones, c.alpha, c.beta,
                           c.data + row * c.stride);
    }
  });
}

// Rows of A are read in place a tile at a time, and columns are transposed a few tiles at a time.
void Sgemm::run_block(Matrix a, Range rows, Range k, TileArgs tile, float* packed_a) const {
  const Output c = tile.out;
  const bool in_place = a.col_stride == 1 && k.size();
  const int64_t height = kernels_->gemm->f32.mr * (in_place ? 1 : kPackedTiles),
                count = ceil_div(rows.size(), height);
  for (int64_t i = 0; i < count; ++i) {
    const Range part = in_place ? split(rows.size(), count, i) : piece(rows.size(), height, i);
    const int64_t top = rows.begin + part.begin, bottom = rows.begin + part.end;
    for (int64_t next = bottom; in_place && next < std::min(rows.end, bottom + height); ++next)
      prefetch_row(at(a, next, k.begin), std::min(k.size(), kRowStart));
    if (!in_place && k.size())
      transpose(*kernels_, at(a, top, k.begin), a.col_stride, packed_a, lda_, k.size(),
                part.size());
    tile.out = from(c, top, 0);
    gemm_block(kernels_->gemm->f32, tile, in_place ? at(a, top, k.begin) : packed_a,
               (in_place ? a.row_stride : lda_) * sizeof(float), int(part.size()));
  }
}

}  // namespace primserve
