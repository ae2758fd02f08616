// Windows over single channels: depthwise convolution, pooling and resampling.
#include "kernels/window.h"

#include "kernels/math.h"
#include "kernels/quantization.h"

namespace primserve::PS_ISA {
namespace {

enum class Window { kDepthwise, kWeightedTaps, kSum, kMax };

// int8 windows are summed in f32, which is exact for a few hundred products.
// `first` is the channel at which the output begins.
template <Window kind, bool is_int8, int Pixels, int Vectors>
PS_INLINE void window_tile(const WindowRun& run, const Output& out, int64_t pixel, int64_t first,
                           int64_t left, int last_lanes) {
  Accumulators<Pixels, Vectors> block{last_lanes};
  if (kind == Window::kMax) block.each([](Vec& x, int, int, int) { x = splat(-kInfinity); });
  const int64_t step = run.step, channel = first + left, origin = pixel * step + channel;
  const QuantParams* quant = is_int8 ? &out.epilogue->quant : nullptr;
  const Int8Codec codec(is_int8 ? quant->flip : 0, is_int8 ? zero_point_of(*quant, 0) : 0);
  for (const Tap* tap = run.taps; tap != run.taps + run.tap_count; ++tap) {
    block.each([&](Vec& x, int row, int col, int lanes) {
      const int64_t at = origin + row * step + col;
      const Vec value = is_int8 ? codec.read(static_cast<const uint8_t*>(tap->src) + at, lanes)
                                : load(static_cast<const float*>(tap->src) + at, lanes);
      if constexpr (kind == Window::kDepthwise) {
        x = fma(value, load(tap->weights + channel + col, lanes), x);
      } else if constexpr (kind == Window::kWeightedTaps) {
        x = fma(value, splat(*tap->weights), x);
      } else if constexpr (kind == Window::kSum) {
        x += value;
      } else {
        x = is_int8 ? max(x, value) : maximum(x, value);
      }
    });
  }
  if constexpr (is_int8) {
    if (quant->bias) {
      block.each([&](Vec& x, int, int col, int lanes) {
        x += __builtin_convertvector(load_ints(quant->bias + channel + col, lanes), Vec);
      });
    }
    return finish_sums(block, out, left);
  }
  block.finish(out, pixel, left);
}

template <Window kind, bool is_int8, int Pixels, int Vectors>
[[gnu::noinline]] void window_pixels(const WindowRun& run, int64_t pixel) {
  const auto fill = [&](const Output& out, int64_t first, int64_t count) {
    int64_t left = 0;
    for (; left + Vectors * kLanes <= count; left += Vectors * kLanes) {
      window_tile<kind, is_int8, Pixels, Vectors>(run, out, pixel, first, left, kLanes);
    }
    for (; left < count; left += kLanes) {
      window_tile<kind, is_int8, Pixels, 1>(run, out, pixel, first, left, int(count - left));
    }
  };
  static_assert(Pixels <= kMr, "with_staging has room for the rows of a tile");
  if constexpr (is_int8) return with_staging(run.out, pixel, Pixels, run.channels, fill);
  fill(run.out, 0, run.channels);
  apply_post_ops(run.out, pixel, Pixels, run.channels);
}

// Eight accumulators cover the latency of two FMA units.
template <Window kind, bool is_int8 = false>
void window(const WindowRun& run) {
  if constexpr (!is_int8 && kind != Window::kWeightedTaps) {
    if (run.out.epilogue && run.out.epilogue->is_quantized) return window<kind, true>(run);
  }
  int64_t pixel = 0;
  for (; pixel + 4 <= run.pixels; pixel += 4) window_pixels<kind, is_int8, 4, 2>(run, pixel);
  for (; pixel < run.pixels; ++pixel) window_pixels<kind, is_int8, 1, 4>(run, pixel);
}

}  // namespace

void depthwise(const WindowRun& run) { window<Window::kDepthwise>(run); }
void weighted_taps(const WindowRun& run) { window<Window::kWeightedTaps>(run); }
void pool_sum(const WindowRun& run) { window<Window::kSum>(run); }
void pool_max(const WindowRun& run) { window<Window::kMax>(run); }

void pool_winners(const WindowRun& run, float* winners) {
  for_each_vector(run.channels, [&](int64_t channel, int lanes) {
    Vec best = splat(-kInfinity), winner = run.tap_count ? splat(*run.taps->weights) : Vec{};
    for (const Tap* tap = run.taps; tap != run.taps + run.tap_count; ++tap) {
      const Vec value = load(static_cast<const float*>(tap->src) + channel, lanes);
      const auto stays = (value <= best) | (best != best);
      winner = stays ? winner : splat(*tap->weights);
      best = stays ? best : value;
    }
    store(run.out.data + channel, best, lanes);
    store(winners + channel, winner, lanes);
  });
}

constexpr WindowKernels window_kernels = {
    .depthwise = depthwise,
    .weighted_taps = weighted_taps,
    .pool_max = pool_max,
    .pool_sum = pool_sum,
    .pool_winners = pool_winners,
};

}  // namespace primserve::PS_ISA
