// Depthwise convolution by a sliding window: an input is loaded once for all the pixels of a tile
// that read it. Each sum still runs over its taps in order, and skips those in the padding.
#include "kernels/depthwise.h"

#include "kernels/epilogue.h"
#include "simd/registers.h"

namespace primserve::PS_ISA {
namespace {

// Each vector of channels takes 8 accumulators, up to 7 weights and an input.
constexpr int kVectors = kVectorRegisters / 16;

template <int Vectors>
using Sums = Accumulators<kSlidingPixels, Vectors>;

// A bit for each of `count` columns, `spacing` apart from `first` on, that lies in the row.
PS_INLINE unsigned columns_inside(const SlidingRun& run, int64_t first, int64_t spacing,
                                  int count) {
  const auto columns_before = [=](int64_t edge) -> int64_t {
    if (edge <= first) return 0;
    return edge > first + (count - 1) * spacing ? count : (edge - first + spacing - 1) / spacing;
  };
  return (1u << columns_before(run.inputs)) - (1u << columns_before(0));
}

constexpr int span(int width, int stride) { return (kSlidingPixels - 1) * stride + width; }

// The columns that a tile reads from one row. The first may lie in the padding, so it has no
// pointer.
struct Columns {
  uintptr_t address;
  int64_t step;  // in bytes
  unsigned inside;
};

// Adds `Width` neighbouring taps.
template <int Width, int Stride, int Vectors>
PS_INLINE void add_taps(Sums<Vectors>& sums, Columns in, const float* weights, int64_t tap_stride) {
  Accumulators<Width, Vectors> taps{sums.last_lanes};
  taps.each([&](Vec& x, int tap, int col, int lanes) {
    x = in_register(load(weights + tap * tap_stride + col, lanes));
  });
  constexpr int kSpan = span(Width, Stride);
  _Pragma("GCC unroll 32") for (int i = 0; i < kSpan; ++i) {
    if (__builtin_expect(in.inside >> i & 1, 1)) {
      PS_UNROLL for (int v = 0; v < Vectors; ++v) {
        const float* input = reinterpret_cast<const float*>(in.address) + v * kLanes;
        const Vec x = in_register(load(input, sums.last_lanes));
        PS_UNROLL for (int pixel = 0; pixel < kSlidingPixels; ++pixel) {
          if (const int tap = i - pixel * Stride; tap >= 0 && tap < Width)
            sums.values[pixel][v] = fma(x, taps.values[tap][v], sums.values[pixel][v]);
        }
      }
    }
    in.address = advanced(in.address, in.step);
  }
}

// Fetches a later tile's outputs, and its inputs in the rows that the image row above did not read.
template <int Width, int Stride, int Vectors>
PS_INLINE void prefetch_ahead(const SlidingRun& run, int64_t pixel, int64_t left) {
  // A small window's tile is over before memory can answer.
  pixel += (Width > 3 ? 1 : 2) * kSlidingPixels;
  const int64_t input = (run.first + pixel * run.stride) * run.step + left;
  for (int64_t row = run.row_count - 1; row >= 0 && row >= run.row_count - Stride; --row) {
    prefetch_block<kSlidingPixels * Stride, Vectors * kLanes>(
        uintptr_t(run.rows[row].src) + input * sizeof(float), run.step);
  }
  prefetch_block<kSlidingPixels, Vectors * kLanes>(
      uintptr_t(run.out.data) + (pixel * run.out.stride + left) * sizeof(float), run.out.stride);
}

// A `Width` of 0 stands for any window, whose taps go by sevens where they can slide, or else
// singly.
template <int Width, int Stride, int Vectors, bool kIsInterior = false>
PS_INLINE void tile(const SlidingRun& run, int64_t pixel, int pixels, unsigned inside, int64_t left,
                    int lanes) {
  Sums<Vectors> sums{lanes};
  const int64_t first = run.first + pixel * run.stride, step = run.step * sizeof(float);
  for (const Tap* row = run.rows; row != run.rows + run.row_count; ++row) {
    const uintptr_t start = uintptr_t(row->src) + left * sizeof(float) + first * step;
    const float* weights = row->weights + left;
    if constexpr (Width) {
      // Opaque, or GCC takes its bits apart before the loop, and keeps them on the stack.
      asm("" : "+r"(inside));
      add_taps<Width, Stride>(sums, {start, step, kIsInterior ? ~0u : inside}, weights,
                              run.tap_stride);
    } else {
      int64_t tap = 0;
      const auto add = [&]<int Taps>() {
        const int64_t column = tap * run.spacing;
        const Columns in{start + column * step, run.stride * step,
                         columns_inside(run, first + column, run.stride, span(Taps, 1))};
        add_taps<Taps, 1>(sums, in, weights + tap * run.tap_stride, run.tap_stride);
        tap += Taps;
      };
      while (run.stride == run.spacing && tap + 7 <= run.width) add.template operator()<7>();
      while (tap < run.width) add.template operator()<1>();
    }
  }
  if (run.prefetches) prefetch_ahead<Width, Stride, Vectors>(run, pixel, left);
  if (!kIsInterior) sums.rows = pixels;
  sums.finish(run.out, pixel, left);
}

template <int Width, int Stride>
[[gnu::noinline, gnu::flatten]] void tiles(const SlidingRun& run, int64_t pixel, int pixels) {
  const int64_t channels = run.channels;
  constexpr int kSpan = span(Width, Stride);
  const unsigned inside = columns_inside(run, run.first + pixel * run.stride, 1, kSpan);
  int64_t left = 0;
  // With so few taps, the checks for the border are a third of the instructions.
  if (Width == 3 && inside == (1u << kSpan) - 1 && pixels == kSlidingPixels) {
    for (; left + kVectors * kLanes <= channels; left += kVectors * kLanes)
      tile<Width, Stride, kVectors, true>(run, pixel, pixels, inside, left, kLanes);
  }
  for (; left + kVectors * kLanes <= channels; left += kVectors * kLanes)
    tile<Width, Stride, kVectors>(run, pixel, pixels, inside, left, kLanes);
  if (kVectors > 1 && left + kLanes <= channels) {
    tile<Width, Stride, 1>(run, pixel, pixels, inside, left, kLanes);
    left += kLanes;
  }
  if (const int lanes = int(channels - left) & (kLanes - 1))
    tile<Width, Stride, 1>(run, pixel, pixels, inside, left, lanes);
}

template <int Stride>
auto tiles_of_width(int64_t width) {
  return width == 3   ? tiles<3, Stride>
         : width == 5 ? tiles<5, Stride>
         : width == 7 ? tiles<7, Stride>
                      : tiles<0, 1>;
}

void slide(const SlidingRun& run) {
  const auto compute = run.spacing > 1 || run.stride > 2 ? tiles<0, 1>
                       : run.stride == 1                 ? tiles_of_width<1>(run.width)
                                                         : tiles_of_width<2>(run.width);
  for (int64_t pixel = 0; pixel < run.pixels; pixel += kSlidingPixels) {
    const int64_t left = run.pixels - pixel;
    const int pixels = left < kSlidingPixels ? int(left) : kSlidingPixels;
    compute(run, pixel, pixels);
    apply_post_ops(run.out, pixel, pixels, run.channels);
  }
}

}  // namespace

constexpr DepthwiseKernels depthwise_kernels = {.slide = slide};

}  // namespace primserve::PS_ISA
