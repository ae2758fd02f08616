// Windows over single channels: depthwise convolution, pooling and resampling.
#include "kernels/integers.h"
#include "kernels/math.h"

namespace primserve::PS_ISA {
namespace {

enum class Window { kWeightedSum, kBlend, kSum, kMax };

// Floats hold the products of bytes, and the sums of a few hundred of those, exactly.
// `first` is the channel at which the output begins.
template <Window kind, bool of_bytes, int Pixels, int Vectors>
PS_INLINE void window_tile(const WindowRun& run, const Output& out, int64_t pixel, int64_t first,
                           int64_t left, int last_lanes) {
  Accumulators<Pixels, Vectors> block{last_lanes};
  if (kind == Window::kMax) block.each([](Vec& x, int, int, int) { x = splat(-kInfinity); });
  const int64_t step = run.step, channel = first + left, origin = pixel * step + channel;
  const Integers* integers = of_bytes ? out.epilogue->integers : nullptr;
  const ByteSteps steps(of_bytes ? integers->flip : 0, of_bytes ? zero_of(*integers, 0) : 0);
  for (const Tap* tap = run.taps; tap != run.taps + run.tap_count; ++tap) {
    block.each([&](Vec& x, int row, int col, int lanes) {
      const int64_t at = origin + row * step + col;
      const auto* bytes = reinterpret_cast<const uint8_t*>(tap->src);
      const Vec value = of_bytes ? steps.read(bytes + at, lanes) : load(tap->src + at, lanes);
      if constexpr (kind == Window::kWeightedSum) {
        x = fma(value, load(tap->weights + channel + col, lanes), x);
      } else if constexpr (kind == Window::kBlend) {
        x = fma(value, splat(*tap->weights), x);
      } else if constexpr (kind == Window::kSum) {
        x += value;
      } else {
        x = of_bytes ? max(x, value) : maximum(x, value);
      }
    });
  }
  if constexpr (of_bytes) {
    if (integers->bias) {
      block.each([&](Vec& x, int, int col, int lanes) {
        x += __builtin_convertvector(load_ints(integers->bias + channel + col, lanes), Vec);
      });
    }
    return finish_sums(block, out, left);
  }
  block.finish(out, pixel, left);
}

template <Window kind, bool of_bytes, int Pixels, int Vectors>
[[gnu::noinline]] void window_pixels(const WindowRun& run, int64_t pixel) {
  const auto fill = [&](const Output& out, int64_t first, int64_t count) {
    int64_t left = 0;
    for (; left + Vectors * kLanes <= count; left += Vectors * kLanes) {
      window_tile<kind, of_bytes, Pixels, Vectors>(run, out, pixel, first, left, kLanes);
    }
    for (; left < count; left += kLanes) {
      window_tile<kind, of_bytes, Pixels, 1>(run, out, pixel, first, left, int(count - left));
    }
  };
  if constexpr (of_bytes) return with_room(run.out, pixel, Pixels, run.channels, fill);
  fill(run.out, 0, run.channels);
  finish_steps(run.out, pixel, Pixels, run.channels);
}

// Eight accumulators cover the latency of two FMA units.
template <Window kind, bool of_bytes = false>
void window(const WindowRun& run) {
  if constexpr (!of_bytes && kind != Window::kBlend) {
    if (run.out.epilogue && run.out.epilogue->integers) return window<kind, true>(run);
  }
  int64_t pixel = 0;
  for (; pixel + 4 <= run.pixels; pixel += 4) window_pixels<kind, of_bytes, 4, 2>(run, pixel);
  for (; pixel < run.pixels; ++pixel) window_pixels<kind, of_bytes, 1, 4>(run, pixel);
}

}  // namespace

void depthwise(const WindowRun& run) { window<Window::kWeightedSum>(run); }
void blend(const WindowRun& run) { window<Window::kBlend>(run); }
void pool_sum(const WindowRun& run) { window<Window::kSum>(run); }
void pool_max(const WindowRun& run) { window<Window::kMax>(run); }

void pool_winners(const WindowRun& run, float* winners) {
  for_each_vector(run.channels, [&](int64_t channel, int lanes) {
    Vec best = splat(-kInfinity), winner = run.tap_count ? splat(*run.taps->weights) : Vec{};
    for (const Tap* tap = run.taps; tap != run.taps + run.tap_count; ++tap) {
      const Vec value = load(tap->src + channel, lanes);
      const auto stays = (value <= best) | (best != best);
      winner = stays ? winner : splat(*tap->weights);
      best = stays ? best : value;
    }
    store(run.out.data + channel, best, lanes);
    store(winners + channel, winner, lanes);
  });
}

}  // namespace primserve::PS_ISA
