// Pooling of s8 or u8.
#include "kernels/int8_pooling.h"

#include "kernels/int8_epilogue.h"
#include "kernels/quantization.h"

namespace primserve::PS_ISA {
namespace {

// Combines the taps of `Pixels` windows from `origin`, for one vector of channels.
template <bool kIsMax, int Pixels>
PS_INLINE void combine(const WindowRun& run, int64_t origin, int lanes, Ints (*to)[kTileVectors],
                       int v) {
  const int flip = run.out.epilogue->quant.flip;
  Ints results[Pixels] = {};
  for (const Tap* tap = run.taps; tap != run.taps + run.tap_count; ++tap) {
    PS_UNROLL for (int i = 0; i < Pixels; ++i) {
      const Ints x =
          load_bytes(static_cast<const uint8_t*>(tap->src) + origin + i * run.step, lanes) ^ flip;
      results[i] = !kIsMax ? results[i] + x : results[i] > x ? results[i] : x;
    }
  }
  const bool is_empty = kIsMax && !run.tap_count;
  PS_UNROLL for (int i = 0; i < Pixels; ++i) to[i][v] =
      is_empty ? Ints(splat(-kInfinity)) : results[i];
}

// To the epilogue, this is a convolution whose weights are 1.
template <bool kIsMax>
void pool(const WindowRun& run) {
  constexpr int kPixels = 4;
  Ints results[kMaxInt8Rows][kTileVectors], weight_sums[kTileVectors];
  for (Ints& each : weight_sums) each = Ints{} + (kIsMax ? 1 : int32_t(run.tap_count));
  for (int64_t top = 0; top < run.pixels; top += kMaxInt8Rows) {
    const int pixels = run.pixels - top < kMaxInt8Rows ? int(run.pixels - top) : kMaxInt8Rows;
    Output out = run.out;
    out.row += top;
    Int8Epilogue epilogue(out, pixels, run.channels);
    for (int64_t left = 0; left < run.channels; left += kNr) {
      const int64_t cols = run.channels - left < kNr ? run.channels - left : kNr;
      for_each_vector(cols, [&](int64_t col, int lanes) {
        const auto origin = [&](int pixel) { return (top + pixel) * run.step + left + col; };
        const int v = int(col / kLanes);
        int at = 0;
        for (; at + kPixels <= pixels; at += kPixels)
          combine<kIsMax, kPixels>(run, origin(at), lanes, results + at, v);
        for (; at < pixels; ++at) combine<kIsMax, 1>(run, origin(at), lanes, results + at, v);
      });
      epilogue.finish({results, run.tap_count ? weight_sums : nullptr, 0}, left);
    }
  }
}

}  // namespace

void pool_max_int8(const WindowRun& run) { pool<true>(run); }
void pool_sum_int8(const WindowRun& run) { pool<false>(run); }

}  // namespace primserve::PS_ISA
