// Cuts matrix products into blocks that fit the caches, and shares them among threads.
// A is read in place through row pointers; B is packed in panels of tile_cols columns.
#pragma once

#include <optional>
#include <span>

#include "core/threads.h"
#include "kernels/kernels.h"

namespace primserve {

// Bounds on the table of row pointers, which lives on the stack.
constexpr int kMaxTileRows = 8;
constexpr int kMaxStripTaps = 64;

struct GemmShape {
  int64_t batch;
  int64_t rows;
  int64_t cols;
  int64_t taps;             // the sum has this many segments
  int64_t depth;            // of this many values
  bool whole_sums = false;  // partial sums may not be kept in the output
  // If given: the only rows to compute, in strips of at most tile_rows.
  std::optional<std::span<const Range>> strips = {};
  int64_t panel_stride = 0;  // if the panels have gaps between them
  // Picks the tile. For s8, a value of the sum is four bytes.
  ps_data_type_t weights = ps_f32;
};

// An odd number of cache lines. Rows a power of two apart would all fall in one set of the cache.
constexpr int64_t spaced(int64_t floats) { return round_up(floats, 32) + 16; }

// Moves a pointer by some values of the type that it really points to.
inline const float* advanced(const float* pointer, int64_t count, int64_t size) {
  return reinterpret_cast<const float*>(reinterpret_cast<const std::byte*>(pointer) + count * size);
}

// The matrices of a batch of products.
class GemmOperands {
 public:
  virtual const float* panels(int64_t batch) const = 0;
  virtual Output output(int64_t batch) const = 0;
  // Fills pointers[tap - taps.begin][row - rows.begin], which has tile_rows for each tap.
  virtual void locate(int64_t batch, Range rows, Range taps, int thread,
                      const float** pointers) const = 0;
  // For the tile of bytes.
  virtual ByteGroups groups(Range /*rows*/) const { return {}; }

 protected:
  ~GemmOperands() = default;
};

// Each sum runs in order whatever the blocks, so the results do not depend on `threads`.
void gemm(const Kernels& kernels, int threads, const GemmShape& shape,
          const GemmOperands& operands);

}  // namespace primserve
