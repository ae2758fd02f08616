// Windows whose taps differ from pixel to pixel, and so are listed: resampling, and gradients of
// pooling.
#pragma once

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
    const int64_t depth = axes_[0].size(), height = axes_[1].size(), width = axes_[2].size();
    parallel_ranges(
        threads_, batch_ * depth * height * width, channels_ * 2, [&](Range part, int thread) {
          Tap* taps = taps_.of(args, thread);
          float* weights = weights_.of(args, thread);
          for (int64_t pixel = part.begin; pixel < part.end;) {
            const int64_t row = pixel / width, end = std::min(part.end, (row + 1) * width);
            const float* image = src + row / (height * depth) * batch_stride_;
            const auto &zs = axes_[0][row / height % depth], &ys = axes_[1][row % height];
            for (; pixel < end; ++pixel) {
              int64_t count = 0;
              for (const AxisTap& z : zs) {
                for (const AxisTap& y : ys) {
                  for (const AxisTap& x : axes_[2][pixel - row * width]) {
                    double weight = rank_ > 1 ? combine(y.weight, x.weight) : x.weight;
                    weights[count] = float(rank_ > 2 ? combine(z.weight, weight) : weight);
                    taps[count] = {image + z.from + y.from + x.from, weights + count};
                    ++count;
                  }
                }
              }
              const Output at{out.data + pixel * out.stride, out.stride, out.epilogue, pixel, 0};
              body(WindowRun{taps, count, 0, 1, channels_, at}, thread);
            }
          }
        });
  }

  // Sets `dst`, which is dense with channels last, to the weighted sums.
  void weighted_sum(const Kernels& kernels, const Args& args, const float* src, float* dst,
                    const Epilogue* epilogue = nullptr) const;

 private:
  std::vector<AxisTaps> axes_;  // depth, height and width, with `from` counting floats
  int rank_;
  int threads_;
  int64_t batch_, batch_stride_, channels_;
  PerThread<Tap> taps_;
  PerThread<> weights_;
};

}  // namespace primserve
