// The transforms of Winograd's F(4x4, 3x3), on the points 0, +-a, +-b and infinity.
#include "kernels/winograd.h"

#include "kernels/epilogue.h"
#include "simd/registers.h"

namespace primserve::PS_ISA {
namespace {

// Points on either side of 1 round less than the usual 1 and 2, and a b = 1 saves a multiplication.
constexpr float kA = 0.70710678f, kASquared = 0.5f;
constexpr float kB = 1.41421356f, kBSquared = 2;

// The denominators of Lagrange's polynomials, which the output transform divides by.
constexpr float kOverA = 1 / (2 * kASquared * (kASquared - kBSquared));
constexpr float kOverB = 1 / (2 * kBSquared * (kBSquared - kASquared));

PS_INLINE Vec plus_times(Vec sum, float factor, Vec x) { return fma(x, splat(factor), sum); }

// Each transform works along one axis: in(i) reads, and out(i, value) writes.
template <class In, class Out>
PS_INLINE void transform_input(In in, Out out) {
  const Vec d1 = in(1), d2 = in(2), d3 = in(3), d4 = in(4);
  out(0, plus_times(in(0) + d4, -(kASquared + kBSquared), d2));
  const Vec even_a = plus_times(d4, -kBSquared, d2), odd_a = plus_times(d3, -kBSquared, d1);
  out(1, plus_times(even_a, kA, odd_a));
  out(2, plus_times(even_a, -kA, odd_a));
  const Vec even_b = plus_times(d4, -kASquared, d2), odd_b = plus_times(d3, -kASquared, d1);
  out(3, plus_times(even_b, kB, odd_b));
  out(4, plus_times(even_b, -kB, odd_b));
  out(5, plus_times(in(5) + d1, -(kASquared + kBSquared), d3));
}

// A filter's polynomial at one of the points.
template <class In>
PS_INLINE Vec filter_at(int point, In in) {
  if (point == 0 || point == 5) return in(point ? 2 : 0);
  const Vec even = plus_times(in(0), point < 3 ? kASquared : kBSquared, in(2));
  return plus_times(even, point < 3 ? kA : kB, point % 2 ? in(1) : -in(1));
}

template <class In, class Out>
PS_INLINE void transform_output(In in, Out out) {
  const Vec even_a = in(1) + in(2), odd_a = in(1) - in(2);
  const Vec even_b = in(3) + in(4), odd_b = in(3) - in(4);
  out(0, plus_times(plus_times(in(0), kOverA, even_a), kOverB, even_b));
  out(1, plus_times(odd_a * (kOverA * kA), kOverB * kB, odd_b));
  out(2, plus_times(even_a * (kOverA * kASquared), kOverB * kBSquared, even_b));
  out(3, plus_times(plus_times(in(5), kOverA * kA * kASquared, odd_a), kOverB * kB * kBSquared,
                    odd_b));
}

template <int Row = 0>
PS_INLINE void weights_row(const float* taps, int64_t tap_stride, int row, Planes out) {
  if constexpr (Row + 1 < kWinogradInputs) {
    if (row != Row) return weights_row<Row + 1>(taps, tap_stride, row, out);
  }
  // The taps often share one set of the cache, so a cache line is used whole before it can be
  // evicted.
  for (int64_t i = 0; i < out.count; i += 2 * kLanes) {
    Vec along[2][3];
    PS_UNROLL for (int x = 0; x < 3; ++x) {
      PS_UNROLL for (int v = 0; v < 2; ++v) {
        const float* column = taps + x * tap_stride + i + v * kLanes;
        along[v][x] = filter_at(Row, [&](int y) { return load(column + 3 * y * tap_stride); });
      }
    }
    PS_UNROLL for (int col = 0; col < kWinogradInputs; ++col) {
      PS_UNROLL for (int v = 0; v < 2; ++v) {
        store(out.data + col * out.stride + i + v * kLanes,
              filter_at(col, [&](int x) { return along[v][x]; }));
      }
    }
  }
}

}  // namespace

// The same sums as `weights` and the GEMM micro-kernel give, for one vector of a panel.
template <int Row>
PS_INLINE void multiply_few_vector(const FewTiles& args, int64_t left) {
  Vec sums[kWinogradInputs][kFewTiles] = {};
  const int64_t plane = args.products.stride, across = args.tap_stride * int64_t{sizeof(float)};
  float* const products = args.products.data + Row * kWinogradInputs * plane + left;
  const auto each_sum = [&](auto body) {
    PS_UNROLL for (int col = 0; col < kWinogradInputs; ++col) {
      PS_UNROLL for (int tile = 0; tile < kFewTiles; ++tile) {
        body(sums[col][tile], products + col * plane + tile * kNr);
      }
    }
  };
  if (args.accumulate) each_sum([](Vec& sum, const float* at) { sum = load(at); });
  const float* inputs = args.inputs + Row * kWinogradInputs * kFewTilesPlane;
  uintptr_t top = uintptr_t(args.taps + left), middle = top + 3 * across, bottom = top + 6 * across;
  // Between them, the six rows fetch the next nine taps.
  const int64_t next = args.next_taps * int64_t{sizeof(float)};
  const int64_t ahead[] = {next + Row * across, next + (6 + Row / 2) * across};
  for (const float* end = inputs + args.channels; inputs != end; ++inputs) {
    prefetch_to_l2(top + ahead[0]);
    prefetch_to_l2(top + ahead[1]);
    Vec along[3];
    PS_UNROLL for (int x = 0; x < 3; ++x) {
      along[x] = in_register(filter_at(Row, [&](int y) {
        const uintptr_t row = y == 0 ? top : y == 1 ? middle : bottom;
        return load(reinterpret_cast<const float*>(row + x * across));
      }));
    }
    PS_UNROLL for (int col = 0; col < kWinogradInputs; ++col) {
      const Vec weight = filter_at(col, [&](int x) { return along[x]; });
      PS_UNROLL for (int tile = 0; tile < kFewTiles; ++tile) {
        const float input = inputs[col * kFewTilesPlane + tile * kFewTilesChunk];
        sums[col][tile] = fma(splat(input), weight, sums[col][tile]);
      }
    }
    top = advanced(top, kNr * sizeof(float));
    middle = advanced(middle, kNr * sizeof(float));
    bottom = advanced(bottom, kNr * sizeof(float));
  }
  each_sum([](Vec sum, float* at) { store(at, sum); });
}

template <int Row = 0>
void multiply_few(const FewTiles& args, int row) {
  if constexpr (Row + 1 < kWinogradInputs) {
    if (row != Row) return multiply_few<Row + 1>(args, row);
  }
  for (int64_t left = 0; left < args.products.count; left += kLanes)
    multiply_few_vector<Row>(args, left);
}

// The planes have room for whole vectors.
void winograd_input(const float* const* pixels, int64_t first, Planes out) {
  for_each_vector(out.count, [&](int64_t i, int lanes) {
    Vec half[kWinogradInputs][kWinogradInputs];
    PS_UNROLL for (int x = 0; x < kWinogradInputs; ++x) {
      transform_input(
          [&](int y) { return load(pixels[y * kWinogradInputs + x] + first + i, lanes); },
          [&](int y, Vec value) { half[y][x] = value; });
    }
    float* plane = out.data + i;
    for (const auto& row : half) {
      transform_input([&](int x) { return row[x]; },
                      [&](int x, Vec value) { store(plane + x * out.stride, value); });
      plane += kWinogradInputs * out.stride;
    }
  });
}

// Every output of a tile is rounded in proportion to the tile's largest input. So that input may
// not dwarf the largest of any one window, nor be so large that the transforms overflow.
bool winograd_is_safe(const float* const* pixels, int64_t channels, int rows, int cols) {
  // Six bits of a float's 24. The activations of trained networks seldom vary more within a tile.
  constexpr float kMaxRatio = 64, kMaxValue = 1e30f;
  static_assert(kWinogradOutputs <= kMr, "an unsafe tile's rows run on the GEMM micro-kernel");
  // As integers, magnitudes keep their order, and NaN comes above infinity.
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints high = {}, low = INT32_MAX + Ints{}, in_row[kWinogradInputs][kWinogradOutputs];
  for (int y = 0; y < kWinogradInputs; ++y, pixels += kWinogradInputs) {
    Ints in_pixel[kWinogradInputs] = {};
    for_each_vector(channels, [&](int64_t i, int lanes) {
      PS_UNROLL for (int x = 0; x < kWinogradInputs; ++x) in_pixel[x] =
          larger(in_pixel[x], Ints(load(pixels[x] + i, lanes)) & INT32_MAX);
    });
    PS_UNROLL for (int x = 0; x < kWinogradOutputs; ++x) in_row[y][x] =
        larger(larger(in_pixel[x], in_pixel[x + 1]), in_pixel[x + 2]);
    high = larger(high, larger(in_row[y][0], in_row[y][kWinogradOutputs - 1]));
  }
  for (int y = 0; y < rows; ++y) {
    for (int x = 0; x < cols; ++x) {
      const Ints in_window = larger(larger(in_row[y][x], in_row[y + 1][x]), in_row[y + 2][x]);
      low = in_window < low ? in_window : low;
    }
  }
  if (nonzero_lanes(high > Ints(splat(kMaxValue)))) return false;
  // Each lane has its own channels. After a ReLU some lane often has a window of zeros, which is
  // harmless if another lane fills every window, and most lanes are of that size.
  const Vec floor = Vec(high) * (1 / kMaxRatio);
  const Vec needed =
      across_lanes(floor > Vec(low) ? floor : Vec{}, [](Vec a, Vec b) { return max(a, b); });
  return nonzero_lanes(Vec(low) >= needed) &&
         2 * __builtin_popcount(nonzero_lanes(Vec(high) < needed)) <= kLanes;
}

void winograd_weights(const float* taps, int64_t tap_stride, int row, Planes out) {
  weights_row(taps, tap_stride, row, out);
}

void winograd_output(Planes in, const Output& out, int64_t width, int rows, int cols) {
  for_each_vector(in.count, [&](int64_t i, int lanes) {
    Vec half[kWinogradOutputs][kWinogradInputs];
    PS_UNROLL for (int x = 0; x < kWinogradInputs; ++x) {
      transform_output(
          [&](int y) { return load(in.data + (y * kWinogradInputs + x) * in.stride + i); },
          [&](int y, Vec value) { half[y][x] = value; });
    }
    for (int y = 0; y < rows; ++y) {
      Accumulators<kWinogradOutputs, 1> line{lanes};
      transform_output([&](int x) { return half[y][x]; },
                       [&](int x, Vec value) { line.values[x][0] = value; });
      if (cols == kWinogradOutputs) {
        line.finish(out, y * width, i);
        continue;
      }
      PS_UNROLL for (int x = 0; x + 1 < kWinogradOutputs; ++x) {
        if (x < cols)
          Accumulators<1, 1>{lanes, {{line.values[x][0]}}}.finish(out, y * width + x, i);
      }
    }
  });
  for (int y = 0; y < rows; ++y) apply_post_ops(out, y * width, cols, in.count);
}

constexpr WinogradKernels winograd_kernels = {
    .input = winograd_input,
    .is_safe = winograd_is_safe,
    .weights = winograd_weights,
    // It takes 24 accumulators, and saves traffic to L2, which only the widest vectors outrun.
    .multiply_few = kVectorRegisters == 32 && kLanes == 16 ? multiply_few<> : nullptr,
    .output = winograd_output,
};

}  // namespace primserve::PS_ISA
