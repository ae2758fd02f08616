// Windows over single channels: depthwise convolution, pooling and resampling.
#include "kernels/window.h"

#include "kernels/epilogue.h"
#include "kernels/int8_pooling.h"
#include "kernels/math.h"

namespace primserve::PS_ISA {
namespace {

enum class Window { kDepthwise, kWeightedTaps, kSum, kMax };

// Pooling this many pixels takes about as long as a fetch from memory.
constexpr int kPixelsAhead = 24;

PS_INLINE void prefetch_ahead(const float* pixel, int64_t stride) {
  const uintptr_t ahead = uintptr_t(pixel) + kPixelsAhead * sizeof(float) * stride;
  __builtin_prefetch(reinterpret_cast<const void*>(ahead));
}

template <Window kind, int Pixels, int Vectors>
PS_INLINE void window_tile(const WindowRun& run, int64_t pixel, int64_t channel, int last_lanes) {
  Accumulators<Pixels, Vectors> block{last_lanes};
  if (kind == Window::kMax) block.each([](Vec& x, int, int, int) { x = splat(-kInfinity); });
  const int64_t step = run.step, origin = pixel * step + channel;
  for (const Tap* tap = run.taps; tap != run.taps + run.tap_count; ++tap) {
    block.each([&](Vec& x, int row, int col, int lanes) {
      const Vec value =
          load(static_cast<const float*>(tap->src) + origin + row * step + col, lanes);
      if constexpr (kind == Window::kDepthwise) {
        x = fma(value, load(tap->weights + channel + col, lanes), x);
      } else if constexpr (kind == Window::kWeightedTaps) {
        x = fma(value, splat(*tap->weights), x);
      } else if constexpr (kind == Window::kSum) {
        x += value;
      } else {
        x = maximum(x, value);
      }
    });
  }
  // The taps jump back and forth, so the CPU does not see that pooling streams through memory.
  if (Pixels > 1 && run.tap_count) {
    const float* newest = static_cast<const float*>(run.taps[run.tap_count - 1].src) + origin;
    const float* dst = run.out.data + pixel * run.out.stride + channel;
    PS_UNROLL for (int row = 0; row < Pixels; ++row) {
      PS_UNROLL for (int col = 0; col < Vectors * kLanes; col += 16) {
        prefetch_ahead(newest + row * step + col, step);
        prefetch_ahead(dst + row * run.out.stride + col, run.out.stride);
      }
    }
  }
  block.finish(run.out, pixel, channel);
}

template <Window kind, int Pixels, int Vectors>
[[gnu::noinline]] void window_pixels(const WindowRun& run, int64_t pixel) {
  int64_t left = 0;
  for (; left + Vectors * kLanes <= run.channels; left += Vectors * kLanes)
    window_tile<kind, Pixels, Vectors>(run, pixel, left, kLanes);
  for (; left < run.channels; left += kLanes)
    window_tile<kind, Pixels, 1>(run, pixel, left, int(run.channels - left));
  apply_post_ops(run.out, pixel, Pixels, run.channels);
}

// Eight accumulators cover the latency of two FMA units.
template <Window kind>
void window(const WindowRun& run) {
  int64_t pixel = 0;
  for (; pixel + 4 <= run.pixels; pixel += 4) window_pixels<kind, 4, 2>(run, pixel);
  for (; pixel < run.pixels; ++pixel) window_pixels<kind, 1, 4>(run, pixel);
}

bool is_int8(const WindowRun& run) { return run.out.epilogue && run.out.epilogue->is_quantized; }

}  // namespace

void depthwise(const WindowRun& run) { window<Window::kDepthwise>(run); }
void weighted_taps(const WindowRun& run) { window<Window::kWeightedTaps>(run); }
void pool_sum(const WindowRun& run) {
  is_int8(run) ? pool_sum_int8(run) : window<Window::kSum>(run);
}
void pool_max(const WindowRun& run) {
  is_int8(run) ? pool_max_int8(run) : window<Window::kMax>(run);
}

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
