// The one matrix tile. Convolution, inner product, matmul and sgemm all come down to it.
#include "kernels/epilogue.h"

namespace primserve::PS_ISA {
namespace {

template <int Rows, int Vectors>
PS_INLINE void tile(const Strip& strip, int64_t left, int last_lanes) {
  Accumulators<Rows, Vectors> sums{last_lanes};
  if (strip.accumulate) {
    sums.each([&](Vec& x, int row, int col, int lanes) {
      x = load(strip.out.data + row * strip.out.stride + left + col, lanes);
    });
  }
  const int64_t panel = left / kTileCols * strip.panel_stride;
  const float* b = strip.b + panel;
  uintptr_t ahead = strip.prefetch + panel * sizeof(float);
  const int64_t depth = strip.depth, step = strip.prefetch_step;
  for (int tap = 0; tap < strip.taps; ++tap) {
    const float* a[Rows];
    PS_UNROLL for (int row = 0; row < Rows; ++row) a[row] = strip.a[tap * kTileRows + row];
    for (int64_t k = 0; k < depth; ++k, b += kTileCols, ahead += step) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      Vec weights[Vectors];
      PS_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load(b + v * kLanes);
      PS_UNROLL for (int row = 0; row < Rows; ++row) {
        const Vec x = splat(a[row][k]);
        PS_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums.values[row][v] = fma(x, weights[v], sums.values[row][v]);
        }
      }
    }
  }
  sums.finish(strip.out, 0, left);
}

// The last panel, with no more vectors than its columns need.
template <int Rows, int Vectors>
[[gnu::noinline]] void narrow_tile(const Strip& strip, int64_t left) {
  const int last_lanes = int(strip.cols - left) - (Vectors - 1) * kLanes;
  if constexpr (Vectors > 1) {
    if (last_lanes <= 0) return narrow_tile<Rows, Vectors - 1>(strip, left);
  }
  tile<Rows, Vectors>(strip, left, last_lanes);
}

template <int Rows>
[[gnu::noinline]] void tiles(const Strip& strip) {
  int64_t left = 0;
  for (; left + kTileCols <= strip.cols; left += kTileCols) {
    tile<Rows, kTileVectors>(strip, left, kLanes);
  }
  if (left < strip.cols) narrow_tile<Rows, kTileVectors>(strip, left);
}

template <int Rows = kTileRows>
PS_INLINE void dispatch(const Strip& strip) {
  if (strip.rows == Rows) return tiles<Rows>(strip);
  if constexpr (Rows > 1) dispatch<Rows - 1>(strip);
}

}  // namespace

void multiply(const Strip& strip) {
  dispatch(strip);
  finish_steps(strip.out, 0, strip.rows, strip.cols);
}

}  // namespace primserve::PS_ISA
