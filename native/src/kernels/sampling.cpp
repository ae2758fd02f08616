#include "kernels/sampling.h"

#include "kernels/epilogue.h"

namespace primserve::PS_ISA {
namespace {

// `Rows` is the number of rows if it is known, and else 0.
template <int Rows, int Vectors>
PS_INLINE void sum_channels(const StencilRun& run, int64_t pixel, int64_t left, int last_lanes) {
  Accumulators<1, Vectors> block{last_lanes};
  for (int64_t i = run.bounds[pixel]; i < run.bounds[pixel + 1]; ++i) {
    const StencilTap column = run.columns[i];
    for (int64_t row = 0; row < (Rows ? Rows : run.row_count); ++row) {
      const float* src = run.src + run.rows[row].offset + column.offset + left;
      const Vec weight = splat(run.rows[row].weight * column.weight);
      block.each(
          [&](Vec& x, int, int col, int lanes) { x = fma(load(src + col, lanes), weight, x); });
    }
  }
  block.finish(run.out, pixel, left);
}

// `Last` is the number of vectors in the last block of a pixel. The blocks before it have two.
template <int Rows, int Last>
[[gnu::noinline]] void sum_pixels(const StencilRun run) {
  const int64_t last = (run.channels - 1) / (2 * kLanes) * (2 * kLanes);
  const int last_lanes = int(run.channels - last) - (Last - 1) * kLanes;
  for (int64_t pixel = 0; pixel < run.pixels; ++pixel) {
    for (int64_t left = 0; left < last; left += 2 * kLanes)
      sum_channels<Rows, 2>(run, pixel, left, kLanes);
    sum_channels<Rows, Last>(run, pixel, last, last_lanes);
  }
}

template <int Rows>
void sum_rows(const StencilRun& run) {
  (run.channels - 1) / kLanes % 2 ? sum_pixels<Rows, 2>(run) : sum_pixels<Rows, 1>(run);
}

void stencil(const StencilRun& run) {
  if (run.channels == 0) return;
  // Nearest and linear resampling of images have one and two rows.
  (run.row_count == 1 ? sum_rows<1> : run.row_count == 2 ? sum_rows<2> : sum_rows<0>)(run);
  apply_post_ops(run.out, 0, run.pixels, run.channels);
}

}  // namespace

constexpr SamplingKernels sampling_kernels = {
    .stencil = stencil,
};

}  // namespace primserve::PS_ISA
