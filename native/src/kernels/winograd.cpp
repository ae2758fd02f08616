// The transforms of Winograd's F(4x4, 3x3), on the points 0, +-a, +-b and infinity.
#include "kernels/epilogue.h"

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
  const float magnitude = point < 3 ? kA : kB;
  const Vec even = plus_times(in(0), point < 3 ? kASquared : kBSquared, in(2));
  return plus_times(even, point % 2 ? magnitude : -magnitude, in(1));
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
  // The taps often share one set of the cache, so a line is used whole before it can be evicted.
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

}  // namespace primserve::PS_ISA
