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
  int64_t most = 1, most_rows = 1;
  for (int i = 0; i < rank_; ++i) {
    int64_t longest = 0;
    for (std::vector<AxisTap>& taps : axes_[i]) {
      longest = std::max<int64_t>(longest, taps.size());
      for (AxisTap& tap : taps) tap.from *= stride(src, 2 + i);
    }
    most_rows = std::exchange(most, most * longest);
  }
  axes_.insert(axes_.begin(), 3 - rank_, AxisTaps(1, {AxisTap{0, 1}}));
  taps_ = {request, most};
  weights_ = {request, most};
  rows_ = {request, most_rows};
  for (const std::vector<AxisTap>& taps : axes_[2]) {
    for (const AxisTap& tap : taps) columns_.push_back({tap.from, float(tap.weight)});
    bounds_.push_back(std::ssize(columns_));
  }
}

void Stencil::for_each_row(FunctionRef<void(int64_t, Range, int)> body) const {
  const int64_t width = axes_[2].size(), rows = batch_ * axes_[0].size() * axes_[1].size();
  parallel_ranges(threads_, rows * width, channels_ * 2, [&](Range part, int thread) {
    for (int64_t row = part.begin / width; row * width < part.end; ++row) {
      const int64_t first = row * width;
      body(row, {std::max(part.begin, first) - first, std::min(part.end - first, width)}, thread);
    }
  });
}

Stencil::Row Stencil::locate(const float* src, int64_t row) const {
  const int64_t depth = axes_[0].size(), height = axes_[1].size();
  return {src + row / (height * depth) * batch_stride_, axes_[0][row / height % depth],
          axes_[1][row % height]};
}

Output Stencil::from_pixel(const Output& out, int64_t row, int64_t column) const {
  const int64_t pixel = row * std::ssize(axes_[2]) + column;
  return {out.data + pixel * out.stride, out.stride, out.epilogue, pixel, 0};
}

void Stencil::weighted_sum(const Kernels& kernels, const Args& args, const float* src,
                           const Output& out) const {
  for_each_row([&](int64_t row, Range xs, int thread) {
    const auto [image, zs, ys] = locate(src, row);
    StencilTap *const rows = rows_.of(args, thread), *end = rows;
    for (const AxisTap& z : zs) {
      for (const AxisTap& y : ys) *end++ = {z.from + y.from, float(z.weight * y.weight)};
    }
    kernels.sampling->stencil({image, rows, end - rows, columns_.data(), &bounds_[xs.begin],
                               xs.size(), channels_, from_pixel(out, row, xs.begin)});
  });
}

}  // namespace primserve
