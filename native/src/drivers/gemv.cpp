// A matrix times a vector is bound by loads, so packing it would treble the time. The depthwise
// kernel multiplies in place, with pieces of the vector for its weights.
#include "drivers/streamed.h"

namespace primserve {
namespace {

// Two of the widest vectors, which is how many the kernel takes side by side.
constexpr int64_t kMaxWidth = 32;

// Rows that are summed at once, and pieces of each. Their tables stay small enough for the stack.
constexpr int64_t kRows = 32, kPieces = 128;

// Columns that are read side by side: as many streams as the CPU's prefetcher follows.
constexpr int64_t kColumns = 8;

// Each lane sums its share of a row, and the lanes are then added.
void sum_rows(const Kernels& kernels, Matrix a, Range rows, int64_t cols, const float* x,
              const Result& y) {
  const int64_t width = std::min<int64_t>(2 * kernels.lanes, cols);
  float lanes[kRows * kMaxWidth];
  const Epilogue adding = Result{lanes, width}.epilogue(false), scaling = y.epilogue(true);
  for (int64_t top = rows.begin; top < rows.end; top += kRows) {
    const int64_t count = std::min(kRows, rows.end - top);
    Tap taps[kPieces];
    for (int64_t col = 0; col < cols;) {
      const Epilogue* epilogue = col ? &adding : nullptr;
      const int64_t length = std::min(width, cols - col);
      const int64_t pieces = std::min(kPieces, (cols - col) / length);
      for (int64_t i = 0; i < pieces; ++i, col += length) taps[i] = {a.at(top, col), x + col};
      kernels.depthwise(
          {taps, pieces, a.row_stride, count, length, {lanes, width, epilogue, 0, 0}});
    }
    float turned[kMaxWidth][kRows];
    kernels.transpose(lanes, width, turned[0], kRows, count, width);
    for (int64_t lane = 0; lane < width; ++lane) taps[lane] = {turned[lane], nullptr};
    kernels.pool_sum({taps, width, 0, 1, count, {y.data + top, 0, &scaling, 0, top}});
  }
}

// Each column is scaled by its element of x, repeated across the lanes.
void sum_columns(const Kernels& kernels, Matrix a, Range rows, int64_t cols, const float* x,
                 Result y) {
  const int64_t width = y.stride = 2 * kernels.lanes;
  for (int64_t first = 0; first < cols; first += kColumns) {
    const int64_t count = std::min(kColumns, cols - first);
    const Epilogue epilogue = y.epilogue(first == 0);
    float factors[kColumns][kMaxWidth];
    for (int64_t i = 0; i < count; ++i) std::fill_n(factors[i], kMaxWidth, x[first + i]);
    for (int64_t top = rows.begin; top < rows.end;) {
      const int64_t length = std::min(width, rows.end - top), pieces = (rows.end - top) / length;
      Tap taps[kColumns];
      for (int64_t i = 0; i < count; ++i) taps[i] = {a.at(top, first + i), factors[i]};
      kernels.depthwise(
          {taps, count, width, pieces, length, {y.data + top, width, &epilogue, 0, top}});
      top += pieces * length;
    }
  }
}

}  // namespace

void multiply_vector(const Kernels& kernels, int threads, Matrix a, int64_t rows, int64_t cols,
                     const float* x, const Result& y) {
  // One long range for each thread, in whole cache lines of y.
  const int64_t share = round_up(ceil_div(rows, threads), 16);
  parallel_for(threads, rows ? ceil_div(rows, share) : 0, [&](int64_t task, int) {
    const Range part = piece(rows, share, task);
    a.col_stride == 1 ? sum_rows(kernels, a, part, cols, x, y)
                      : sum_columns(kernels, a, part, cols, x, y);
  });
}

}  // namespace primserve
