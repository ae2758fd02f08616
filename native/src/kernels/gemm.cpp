// The f32 GEMM micro-kernel, on which convolution, matmul, attention, RNNs and sgemm all run.
#include "kernels/gemm.h"

#include "kernels/epilogue.h"

namespace primserve::PS_ISA {

// A weight in f16. One in bf16 is a plain uint16_t.
enum class Half : uint16_t {};

PS_INLINE Vec load(const Half* source) {
  return load_float16(reinterpret_cast<const uint16_t*>(source));
}

namespace {

// Vectors beyond those of one panel come from the next panels.
template <class Weight, int Rows, int Vectors>
PS_INLINE void tile(const TileArgs& args, int64_t left, int last_lanes) {
  Accumulators<Rows, Vectors> sums{last_lanes};
  if (args.accumulate) {
    sums.each([&](Vec& x, int row, int col, int lanes) {
      x = load(args.out.data + row * args.out.stride + left + col, lanes);
    });
  }
  sums.prefetch(args.out, 0, left);
  const int64_t panel = left / kNr * args.panel_stride;
  const Weight* b = static_cast<const Weight*>(args.b) + panel / sizeof(Weight);
  uintptr_t ahead = args.prefetch + panel;
  const int64_t kc = args.kc, step = args.prefetch_step, next = args.panel_stride / sizeof(Weight);
  for (int tap = 0; tap < args.taps; ++tap) {
    const float* a[Rows];
    PS_UNROLL for (int row = 0; row < Rows; ++row) a[row] =
        static_cast<const float*>(args.a[tap * kMr + row]);
    const auto add_k = [&](int64_t k) {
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
      b += kNr;
    };
    int64_t k = 0;
    // Two at a time halves the prefetches. With four, GCC spills.
    for (; k + 2 <= kc; k += 2, ahead += 2 * step) {
      PS_UNROLL for (int p = 0; p * kTileVectors < Vectors; ++p) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + p * next * sizeof(Weight)), 0, 2);
      }
      add_k(k);
      add_k(k + 1);
    }
    if (k < kc) add_k(k);
  }
  sums.finish(args.out, 0, left);
}

// The last panel, with no more vectors than its columns need.
template <class Weight, int Rows, int Vectors>
[[gnu::noinline]] void narrow_tile(const TileArgs& args, int64_t left) {
  const int last_lanes = int(args.cols - left) - (Vectors - 1) * kLanes;
  if constexpr (Vectors > 1) {
    if (last_lanes <= 0) return narrow_tile<Weight, Rows, Vectors - 1>(args, left);
  }
  tile<Weight, Rows, Vectors>(args, left, last_lanes);
}

// Two FMA units with a latency of four cycles need eight accumulators, so a tile of few rows spans
// several panels.
template <class Weight, int Rows,
          int Panels = (Rows * kTileVectors <= 4 ? 8 / (Rows * kTileVectors) : 1)>
[[gnu::noinline]] void tiles(const TileArgs& args, int64_t left = 0) {
  for (; left + Panels * kNr <= args.cols; left += Panels * kNr) {
    tile<Weight, Rows, Panels * kTileVectors>(args, left, kLanes);
  }
  if (left == args.cols) return;
  if constexpr (Panels > 1) {
    tiles<Weight, Rows, Panels / 2>(args, left);
  } else {
    narrow_tile<Weight, Rows, kTileVectors>(args, left);
  }
}

template <class Weight, int Rows = kMr>
PS_INLINE void dispatch(const TileArgs& args) {
  if (args.rows == Rows) return tiles<Weight, Rows>(args);
  if constexpr (Rows > 1) dispatch<Weight, Rows - 1>(args);
}

}  // namespace

int64_t spin(int64_t rounds) {
  // Volatile at both ends, and a different start for each, keep the compiler from saving work.
  volatile float opaque = 1;
  const Vec one = splat(opaque);
  Accumulators<kMr, kTileVectors> sums{kLanes};
  sums.each([&](Vec& x, int, int, int) { x = splat(opaque); });
  for (int64_t round = 0; round < rounds; ++round) {
    sums.each([&](Vec& x, int, int, int) { x = fma(x, one, one); });
  }
  sums.each([&](Vec& x, int, int, int) {
    opaque = across_lanes(x, [](Vec a, Vec b) { return a + b; })[0];
  });
  return rounds * kMr * kNr * 2;
}

template <class Weight>
void gemm(const TileArgs& args) {
  dispatch<Weight>(args);
  apply_post_ops(args.out, 0, args.rows, args.cols);
}

void gemv(Matrix a, int64_t rows, int64_t cols, const float* x, float alpha, float beta, float* y);

static_assert(kMr <= kMaxMr && kInt8Mr <= kMr);

constexpr GemmKernels gemm_kernels = {
    .f32 = {kMr, kNr, 1, sizeof(float), sizeof(float), gemm<float>},
    .bf16 = {kMr, kNr, 1, sizeof(float), sizeof(uint16_t), gemm<uint16_t>},
    .f16 = {kMr, kNr, 1, sizeof(float), sizeof(Half), gemm<Half>},
    .spin = spin,
    .gemv = gemv,
};

}  // namespace primserve::PS_ISA
