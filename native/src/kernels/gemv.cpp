// A matrix times a vector is bound by loads, so the matrix is read once and in place.
#include "kernels/epilogue.h"
#include "kernels/gemm.h"

namespace primserve::PS_ISA {
namespace {

// Each lane sums its share of a row, and the lanes are then added.
template <int Rows>
void dot_rows(const float* a, int64_t lda, int64_t cols, const float* x, float alpha, float beta,
              float* y) {
  Accumulators<Rows, 2> sums{kLanes};
  int64_t k = 0;
  for (; k + 2 * kLanes <= cols; k += 2 * kLanes) {
    sums.each([&](Vec& sum, int row, int col, int) {
      sum = fma(load(a + row * lda + k + col), load(x + k + col), sum);
    });
  }
  for (int row = 0; row < Rows; ++row) {
    Vec sum = sums.values[row][0] + sums.values[row][1];
    for_each_vector(cols - k, [&](int64_t i, int lanes) {
      sum = fma(load(a + row * lda + k + i, lanes), load(x + k + i, lanes), sum);
    });
    y[row] = alpha * across_lanes(sum, [](Vec p, Vec q) { return p + q; })[0] +
             (beta == 0 ? 0 : beta * y[row]);
  }
}

template <int Cols>
void add_columns(const float* a, int64_t lda, int64_t rows, const float* x, float alpha, float beta,
                 float* y) {
  for_each_vector(rows, [=](int64_t i, int lanes) {
    Vec sum = {};
    PS_UNROLL for (int col = 0; col < Cols; ++col) sum =
        fma(load(a + col * lda + i, lanes), splat(x[col]), sum);
    store(y + i, sum * alpha + (beta == 0 ? Vec{} : load(y + i, lanes) * beta), lanes);
  });
}

}  // namespace

// Four rows give eight accumulators, and the CPU's prefetcher follows eight columns.
void gemv(Matrix a, int64_t rows, int64_t cols, const float* x, float alpha, float beta, float* y) {
  for (int64_t row = 0; a.col_stride == 1 && row < rows; row += rows - row < 4 ? 1 : 4) {
    (rows - row < 4 ? dot_rows<1> : dot_rows<4>)(a.data + row * a.row_stride, a.row_stride, cols, x,
                                                 alpha, beta, y + row);
  }
  for (int64_t col = 0; a.col_stride != 1 && col < cols; col += cols - col < 8 ? 1 : 8) {
    (cols - col < 8 ? add_columns<1> : add_columns<8>)(a.data + col * a.col_stride, a.col_stride,
                                                       rows, x + col, alpha, col ? 1 : beta, y);
  }
}

}  // namespace primserve::PS_ISA
