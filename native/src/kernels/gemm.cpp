// The one matrix tile. Convolution, inner product, matmul and sgemm all come down to it.
#include "kernels/epilogue.h"

namespace primserve::PS_ISA {
namespace {

// Vectors beyond those of one panel come from the next panels.
template <class Weight, int Rows, int Vectors>
PS_INLINE void tile(const Strip& strip, int64_t left, int last_lanes) {
  Accumulators<Rows, Vectors> sums{last_lanes};
  if (strip.accumulate) {
    sums.each([&](Vec& x, int row, int col, int lanes) {
      x = load(strip.out.data + row * strip.out.stride + left + col, lanes);
    });
  }
  sums.prefetch(strip.out, 0, left);
  const int64_t panel = left / kTileCols * strip.panel_stride;
  const Weight* b = reinterpret_cast<const Weight*>(strip.b) + panel;
  uintptr_t ahead = strip.prefetch + panel * sizeof(Weight);
  const int64_t depth = strip.depth, step = strip.prefetch_step, next = strip.panel_stride;
  for (int tap = 0; tap < strip.taps; ++tap) {
    const float* a[Rows];
    PS_UNROLL for (int row = 0; row < Rows; ++row) a[row] = strip.a[tap * kTileRows + row];
    const auto add_products = [&](int64_t k) {
      Vec weights[Vectors];
      PS_UNROLL for (int v = 0; v < Vectors; ++v) {
        weights[v] = load(b + v / kTileVectors * next + v % kTileVectors * kLanes);
      }
      PS_UNROLL for (int row = 0; row < Rows; ++row) {
        const Vec x = splat(a[row][k]);
        PS_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums.values[row][v] = fma(x, weights[v], sums.values[row][v]);
        }
      }
      b += kTileCols;
    };
    int64_t k = 0;
    // Two at a time halves the prefetches. With four, GCC spills.
    for (; k + 2 <= depth; k += 2, ahead += 2 * step) {
      PS_UNROLL for (int p = 0; p * kTileVectors < Vectors; ++p) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + p * next * sizeof(Weight)), 0, 2);
      }
      add_products(k);
      add_products(k + 1);
    }
    if (k < depth) add_products(k);
  }
  sums.finish(strip.out, 0, left);
}

// The last panel, with no more vectors than its columns need.
template <class Weight, int Rows, int Vectors>
[[gnu::noinline]] void narrow_tile(const Strip& strip, int64_t left) {
  const int last_lanes = int(strip.cols - left) - (Vectors - 1) * kLanes;
  if constexpr (Vectors > 1) {
    if (last_lanes <= 0) return narrow_tile<Weight, Rows, Vectors - 1>(strip, left);
  }
  tile<Weight, Rows, Vectors>(strip, left, last_lanes);
}

// Two multipliers with a latency of four cycles need eight sums, so few rows take several panels.
template <class Weight, int Rows,
          int Panels = (Rows * kTileVectors <= 4 ? 8 / (Rows * kTileVectors) : 1)>
[[gnu::noinline]] void tiles(const Strip& strip, int64_t left = 0) {
  for (; left + Panels * kTileCols <= strip.cols; left += Panels * kTileCols) {
    tile<Weight, Rows, Panels * kTileVectors>(strip, left, kLanes);
  }
  if (left == strip.cols) return;
  if constexpr (Panels > 1) {
    tiles<Weight, Rows, Panels / 2>(strip, left);
  } else {
    narrow_tile<Weight, Rows, kTileVectors>(strip, left);
  }
}

template <class Weight, int Rows = kTileRows>
PS_INLINE void dispatch(const Strip& strip) {
  if (strip.rows == Rows) return tiles<Weight, Rows>(strip);
  if constexpr (Rows > 1) dispatch<Weight, Rows - 1>(strip);
}

}  // namespace

int64_t spin(int64_t rounds) {
  // Volatile at both ends, and a different start for each, keep the compiler from saving work.
  volatile float opaque = 1;
  const Vec one = splat(opaque);
  Accumulators<kTileRows, kTileVectors> sums{kLanes};
  sums.each([&](Vec& x, int, int, int) { x = splat(opaque); });
  for (int64_t round = 0; round < rounds; ++round) {
    sums.each([&](Vec& x, int, int, int) { x = fma(x, one, one); });
  }
  sums.each([&](Vec& x, int, int, int) {
    opaque = across_lanes(x, [](Vec a, Vec b) { return a + b; })[0];
  });
  return rounds * kTileRows * kTileCols * 2;
}

void multiply(const Strip& strip) {
  dispatch<float>(strip);
  finish_steps(strip.out, 0, strip.rows, strip.cols);
}

void multiply_bf16(const Strip& strip) {
  dispatch<uint16_t>(strip);
  finish_steps(strip.out, 0, strip.rows, strip.cols);
}

}  // namespace primserve::PS_ISA
