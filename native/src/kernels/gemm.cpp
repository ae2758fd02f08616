// The f32 GEMM micro-kernel, on which convolution, matmul, attention, RNNs and sgemm all run.
#include "kernels/gemm.h"

#include "kernels/epilogue.h"
#include "simd/registers.h"

namespace primserve::PS_ISA {

// A weight in f16. One in bf16 is a plain uint16_t.
enum class Half : uint16_t {};

PS_INLINE Vec load(const Half* source) {
  return load_float16(reinterpret_cast<const uint16_t*>(source));
}

namespace {

// How many k a turn of the loop takes: a vector of them if they go by lane. Otherwise two halve the
// prefetches, and with four GCC spills.
constexpr int kUnroll = kHasFmaByLane ? kLanes : 2;

// Adds a vector of k. With one of each row of A, there are registers for only one or two of B.
template <int Lane = 0, class Weight, int Rows, int Vectors>
PS_INLINE void add_by_lane(Accumulators<Rows, Vectors>& sums, const Vec* values, const Weight* b,
                           int64_t next_panel) {
  PS_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Vec weights =
        in_register(load(b + v / kTileVectors * next_panel + v % kTileVectors * kLanes));
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      sums.values[row][v] = fma_by_lane<Lane>(values[row], weights, sums.values[row][v]);
    }
  }
  if constexpr (Lane + 1 < kLanes) add_by_lane<Lane + 1>(sums, values, b + kNr, next_panel);
}

// What the epilogue of the tile below this one will touch.
template <int Rows, int Vectors>
PS_INLINE void prefetch_next_output(const Output& out, int64_t left) {
  const int64_t below = Rows * out.stride + left;
  prefetch_block<Rows, Vectors * kLanes>(uintptr_t(out.data) + below * sizeof(float), out.stride);
  if (const Epilogue* e = out.epilogue; e && e->addend_stride && !e->adds_output) {
    const int64_t at = (out.row + Rows) * e->addend_stride + out.col + left;
    prefetch_block<Rows, Vectors * kLanes>(uintptr_t(e->addend) + at * sizeof(float),
                                           e->addend_stride);
  }
}

// Vectors beyond those of one panel come from the next panels.
template <class Weight, int Rows, int Vectors>
PS_INLINE void tile(const TileArgs& args, int64_t left, int last_lanes) {
  Accumulators<Rows, Vectors> sums{last_lanes};
  if (args.accumulate) {
    sums.each([&](Vec& x, int row, int col, int lanes) {
      x = load(args.out.data + row * args.out.stride + left + col, lanes);
    });
  }
  if (args.next_a) prefetch_next_output<Rows, Vectors>(args.out, left);
  const int64_t panel = left / kNr * args.panel_stride;
  const Weight* b = static_cast<const Weight*>(args.b) + panel / sizeof(Weight);
  uintptr_t ahead = args.prefetch + panel;
  const int64_t kc = args.kc, step = args.prefetch_step, next = args.panel_stride / sizeof(Weight);
  const int64_t next_a = left == 0 ? args.next_a : 0;
  // Two row tiles between them fetch every line of the next block. One with few rows or narrow
  // weights is often alone and bound by memory, so it can fetch them all.
  constexpr int kBytesPerFetch = 2 * Rows <= kMr || sizeof(Weight) == 2 ? 64 : 128;
  constexpr int kFetches = (kUnroll * kNr * sizeof(Weight) + kBytesPerFetch - 1) / kBytesPerFetch;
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
    while (k + kUnroll <= kc) {
      // The first panel fetches the next tile's rows, a cache line of each at a time.
      if (next_a) {
        PS_UNROLL for (int row = 0; row < Rows; ++row) {
          prefetch_to_l2(uintptr_t(a[row] + k) + next_a);
        }
      }
      const int64_t end = next_a && k + kLineFloats < kc ? k + kLineFloats : kc - kUnroll + 1;
      for (; k < end; k += kUnroll, ahead += kUnroll * step) {
        PS_UNROLL for (int p = 0; p * kTileVectors < Vectors; ++p) {
          PS_UNROLL for (int i = 0; i < kFetches; ++i) {
            prefetch_to_l2(ahead + i * (kUnroll * step / kFetches) + p * next * sizeof(Weight));
          }
        }
        if constexpr (kHasFmaByLane) {
          Vec values[Rows];
          PS_UNROLL for (int row = 0; row < Rows; ++row) values[row] = load(a[row] + k);
          add_by_lane(sums, values, b, next);
          b += kUnroll * kNr;
        } else {
          add_k(k);
          add_k(k + 1);
        }
      }
    }
    for (int i = 1; i < kUnroll && k < kc; ++i) add_k(k++);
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
static void gemm(const TileArgs& args) {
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
