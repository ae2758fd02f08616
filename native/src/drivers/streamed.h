// Matrix products in which neither side is packed beforehand: sgemm, and gradients of weights.
// Each task packs its own blocks as it goes, and uses them while they are in its cache.
#pragma once

#include <cstring>

#include "core/threads.h"
#include "kernels/kernels.h"

namespace primserve {

// The most rows of B that are packed at once. A strip of A this deep takes a fifth of L1.
constexpr int64_t kStreamedDepth = 256;

// One of the two strides is 1.
struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t col_stride;

  const float* at(int64_t row, int64_t col) const {
    return data + row * row_stride + col * col_stride;
  }
};

// Rows that lie far apart defeat the CPU's own prefetcher. This many ahead covers a trip to L3.
constexpr int64_t kRowsAhead = 16;

inline void prefetch_row(const float* row, int64_t count) {
  for (int64_t at = 0; at < count; at += 16) __builtin_prefetch(row + at, 0, 2);
}

// A block of B, as the tile reads it.
struct Panels {
  float* data;
  int64_t stride;
  int64_t width;  // a power of two

  void put(int64_t row, int64_t col, const float* values, int64_t count) const {
    int64_t lane = col & (width - 1);
    float* to = data + (col >> __builtin_ctzll(width)) * stride + row * width;
    for (; count > 0; to += stride, lane = 0) {
      const int64_t length = std::min(count, width - lane);
      // A copy of fixed size needs no call.
      length == 16 ? std::memcpy(to + lane, values, 16 * sizeof(float))
                   : std::memcpy(to + lane, values, length * sizeof(float));
      values += length;
      count -= length;
    }
  }
};

class StreamedOperands {
 public:
  virtual Matrix a(int64_t batch) const = 0;
  // Puts these rows and columns of B at the corner of `panels`.
  virtual void pack(int64_t batch, Range rows, Range cols, const Panels& panels) const = 0;

 protected:
  ~StreamedOperands() = default;
};

struct ProductSize {
  int64_t rows;
  int64_t cols;
  int64_t depth;
  int64_t batch = 1;
};

// C = alpha A B + beta C, where a zero beta leaves C unread. A batch's results lie one below
// another.
struct Result {
  float* data;
  int64_t stride;
  float alpha = 1;
  float beta = 0;

  // What adds a part of the sum to C. The first part also scales it.
  Epilogue epilogue(bool is_first) const;
};

// Where a sum is cut depends on the size alone, so the results do not depend on `threads`.
class StreamedProduct {
 public:
  StreamedProduct(const Kernels& kernels, int threads, ProductSize size);

  int64_t scratch_floats() const { return threads_ * own_floats_ + partial_floats(); }

  void run(const StreamedOperands& operands, const Result& c, float* scratch) const;
  void run(Matrix a, Matrix b, const Result& c, float* scratch) const;

 private:
  void run_task(const StreamedOperands& operands, int64_t batch, Range chunks, Range strips,
                Range panels, const Result& c, float* own) const;
  void add_slabs(const float* partial, const Result& c) const;
  int64_t result_floats() const { return size_.batch * size_.rows * size_.cols; }
  int64_t partial_floats() const { return slabs_ > 1 ? slabs_ * result_floats() : 0; }

  const Kernels* kernels_;
  ProductSize size_;
  int threads_;
  int64_t strips_, panels_;
  int64_t chunks_, slabs_;  // parts of the sum: a task runs through the chunks of one slab
  int64_t row_blocks_ = 1, col_blocks_;
  int64_t line_, panel_stride_, block_floats_, own_floats_;  // in a thread's scratch
};

// y = alpha A x + beta y, for a contiguous x and y, with A read once and in place.
void multiply_vector(const Kernels& kernels, int threads, Matrix a, int64_t rows, int64_t cols,
                     const float* x, const Result& y);

}  // namespace primserve
