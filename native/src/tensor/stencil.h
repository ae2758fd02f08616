// Windows whose taps differ from pixel to pixel, and so are listed: resampling, and gradients of
// pooling.
#pragma once

#include "kernels/sampling.h"
#include "kernels/window.h"
#include "platform/scratch.h"
#include "platform/thread_pool.h"
#include "tensor/descriptor.h"

namespace primserve {

struct AxisTap {
  int64_t from;
  double weight;
};

// The taps of each output coordinate along one axis.
using AxisTaps = std::vector<std::vector<AxisTap>>;

// The same taps seen from their `inputs` coordinates, which carries a gradient back.
AxisTaps transposed(const AxisTaps& taps, int64_t inputs);

// Runs a window kernel on each output pixel, whose taps are all combinations of its axes' taps.
class Stencil {
 public:
  // `axes` are the 1 to 3 spatial ones of `src`, which is f32 with contiguous channels.
  Stencil(Request& request, std::vector<AxisTaps> axes, const Desc& src);

  // Calls body(run, thread). Each tap points to one weight: the `combine` of its axes' weights.
  template <class Body, class Combine = std::multiplies<>>
  void run(const Args& args, const float* src, const Output& out, const Body& body,
           Combine combine = {}) const {
    for_each_row([&](int64_t row, Range xs, int thread) {
      Tap* taps = taps_.of(args, thread);
      float* weights = weights_.of(args, thread);
      const auto [image, zs, ys] = locate(src, row);
      for (int64_t column = xs.begin; column < xs.end; ++column) {
        int64_t count = 0;
        for (const AxisTap& z : zs) {
          for (const AxisTap& y : ys) {
            for (const AxisTap& x : axes_[2][column]) {
              double weight = rank_ > 1 ? combine(y.weight, x.weight) : x.weight;
              weights[count] = float(rank_ > 2 ? combine(z.weight, weight) : weight);
              taps[count] = {image + z.from + y.from + x.from, weights + count};
              ++count;
            }
          }
        }
        body(WindowRun{taps, count, 0, 1, channels_, from_pixel(out, row, column)}, thread);
      }
    });
  }

  // Sets `out`, whose rows are the pixels, to the weighted sums.
  void weighted_sum(const Kernels& kernels, const Args& args, const float* src,
                    const Output& out) const;

 private:
  struct Row {
    const float* image;
    const std::vector<AxisTap>&zs, &ys;
  };

  // Calls body(row, columns, thread), with the rows of all images and depths counted together.
  void for_each_row(FunctionRef<void(int64_t, Range, int)> body) const;
  Row locate(const float* src, int64_t row) const;
  Output from_pixel(const Output& out, int64_t row, int64_t column) const;

  std::vector<AxisTaps> axes_;  // depth, height and width, with `from` counting floats
  int rank_;
  int threads_;
  int64_t batch_, batch_stride_, channels_;
  PerThread<Tap> taps_;
  PerThread<> weights_;
  // The taps along the width, end to end, and where each pixel's begin.
  std::vector<StencilTap> columns_;
  std::vector<int64_t> bounds_ = {0};
  PerThread<StencilTap> rows_;
};

}  // namespace primserve
