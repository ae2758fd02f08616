// GEMMs in which neither side is packed beforehand: sgemm, and gradients of weights. Each task
// packs its own blocks of B as it goes, and uses them while they are in its cache.
#pragma once

#include "kernels/gemm.h"
#include "platform/scratch.h"
#include "platform/thread_pool.h"

namespace primserve {

// The most rows of B that are packed at once. A row tile of A this long takes a fifth of L1.
constexpr int64_t kSgemmKc = 256;

inline const float* at(Matrix m, int64_t row, int64_t col) {
  return m.data + row * m.row_stride + col * m.col_stride;
}

// Rows that lie far apart defeat the CPU's own prefetcher. This many ahead covers a trip to L3.
constexpr int64_t kRowsAhead = 16;

inline void prefetch_row(const float* row, int64_t count) {
  for (int64_t at = 0; at < count; at += 16) __builtin_prefetch(row + at, 0, 2);
}

// A packed block of B.
struct Panels {
  float* data;
  int64_t stride;
  int64_t width;  // a power of two

  void put(int64_t row, int64_t col, const float* values, int64_t count) const {
    int64_t lane = col & (width - 1);
    float* to = data + (col >> __builtin_ctzll(width)) * stride + row * width;
    for (; count > 0; to += stride, lane = 0) {
      const int64_t length = std::min(count, width - lane);
      // The compiler inlines a copy of fixed size.
      length == 16 ? std::memcpy(to + lane, values, 16 * sizeof(float))
                   : std::memcpy(to + lane, values, length * sizeof(float));
      values += length;
      count -= length;
    }
  }
};

// C = alpha A B + beta C, where a zero beta leaves C unread. A batch's results lie one below
// another.
struct ScaledOutput {
  // What adds a part of the sum to C. The first part also scales it.
  Epilogue epilogue(bool is_first) const;

  float* data;
  int64_t stride;
  float alpha = 1;
  float beta = 0;
};

// Where K is cut depends on the shape alone, so the results do not depend on `threads`.
class Sgemm {
 public:
  // Puts these rows and columns of a batch's B at the corner of `panels`.
  using PackB = FunctionRef<void(int64_t batch, Range rows, Range cols, const Panels& panels)>;

  Sgemm(ScratchLayout& layout, const Kernels& kernels, int threads, int64_t m, int64_t n, int64_t k,
        int64_t batch = 1);

  // The As of a batch lie one below another.
  void run(const Scratch& memory, Matrix a, PackB pack_b, const ScaledOutput& c) const;
  void run(const Scratch& memory, Matrix a, Matrix b, const ScaledOutput& c) const;

 private:
  void run_block(Matrix a, Range rows, Range k, TileArgs tile, float* packed_a) const;
  void gemv(Matrix a, int64_t rows, const float* x, const ScaledOutput& y) const;

  const Kernels* kernels_;
  int64_t m_, n_, k_, batch_;
  int threads_;
  int64_t row_tiles_, panels_;
  int64_t k_blocks_, splits_;  // a task runs through the K blocks of one split
  int64_t row_blocks_ = 1, col_blocks_;
  int64_t lda_, panel_stride_;  // of the packed blocks
  PerThread<> packed_a_, packed_b_;
  int64_t partials_;
};

}  // namespace primserve
