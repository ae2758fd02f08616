#include "tensor/stencil.h"

#include "kernels/window.h"

namespace primserve {

AxisTaps transposed(const AxisTaps& taps, int64_t inputs) {
  AxisTaps result(inputs);
  for (int64_t out = 0; out < std::ssize(taps); ++out) {
    for (const AxisTap& tap : taps[out]) result[tap.from].push_back({out, tap.weight});
  }
  return result;
}

Stencil::Stencil(Request& request, std::vector<AxisTaps> axes, const Desc& src)
    : axes_(std::move(axes)),
      rank_(src.ndims - 2),
      threads_(request.threads),
      batch_(src.dims[0]),
      batch_stride_(stride(src, 0)),
      channels_(src.dims[1]) {
  int64_t most = 1;
  for (int i = 0; i < rank_; ++i) {
    int64_t longest = 0;
    for (std::vector<AxisTap>& taps : axes_[i]) {
      longest = std::max<int64_t>(longest, taps.size());
      for (AxisTap& tap : taps) tap.from *= stride(src, 2 + i);
    }
    most *= longest;
  }
  axes_.insert(axes_.begin(), 3 - rank_, AxisTaps(1, {AxisTap{0, 1}}));
  taps_ = {request, most};
  weights_ = {request, most};
}

void Stencil::weighted_sum(const Kernels& kernels, const Args& args, const float* src, float* dst,
                           const Epilogue* epilogue) const {
  run(args, src, {dst, channels_, epilogue, 0, 0},
      [&](const WindowRun& pixel, int) { kernels.window->weighted_taps(pixel); });
}

}  // namespace primserve
