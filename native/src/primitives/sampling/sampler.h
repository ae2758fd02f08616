// Runs the primitives whose output pixels each combine some weighted pixels of an image, which the
// values of another tensor choose.
//
// A sampler is made on each run, from the operation and its arguments. Its `taps(n, pixel, visit)`
// calls visit(offset, weight) for each tap of one output pixel. The offset is that of the tap's
// first channel in src, or negative for a tap outside the image, whose value is 0.
#pragma once

#include "kernels/window.h"
#include "primitives/reference.h"
#include "tensor/layout.h"

namespace primserve {

template <class Sampler>
void sum_taps(const Kernels& kernels, const Sampler& sampler, int64_t n, int64_t pixel,
              const float* src, float* dst, int64_t channels) {
  // Enough for tricubic interpolation. With more, the sum so far becomes the first tap.
  constexpr int kMostTaps = 64;
  Tap taps[kMostTaps];
  float weights[kMostTaps];
  int count = 0;
  const auto flush = [&] {
    kernels.window->weighted_taps({taps, count, 0, 1, channels, {dst, channels, nullptr, 0, 0}});
  };
  const auto add = [&](const float* from, float weight) {
    weights[count] = weight;
    taps[count] = {from, weights + count};
    ++count;
  };
  sampler.taps(n, pixel, [&](int64_t offset, float weight) {
    if (offset < 0) return;
    if (count == kMostTaps) {
      flush();
      count = 0;
      add(dst, 1);
    }
    add(src + offset, weight);
  });
  flush();
}

template <class Sampler>
void max_of_taps(const Sampler& sampler, int64_t n, int64_t pixel, const float* src, float* dst,
                 int64_t channels) {
  std::fill_n(dst, channels, -INFINITY);
  sampler.taps(n, pixel, [&](int64_t offset, float weight) {
    for (int64_t c = 0; c < channels; ++c) {
      const float term = offset < 0 ? 0 : weight * src[offset + c];
      dst[c] = term > dst[c] || term != term ? term : dst[c];
    }
  });
}

template <class Sampler>
Runner sample_channels_last(Request& request, const Kernels& kernels) {
  auto& op = request.op<typename Sampler::Op>();
  resolve_layout(op.src_desc, channels_last(op.src_desc.ndims));
  if (!Sampler::resolve_layouts(op) || !is_contiguous(op.src_desc, 1) ||
      !resolve_layout(op.dst_desc, channels_last(op.dst_desc.ndims)))
    return {};
  return [op, &kernels, threads = request.threads](const Args& args) {
    const Sampler sampler(op, args);
    const int64_t channels = op.dst_desc.dims[1], pixels = element_count(op.dst_desc, 2);
    if (channels == 0) return;
    // Finding a pixel's taps costs as much as moving about a hundred values.
    const int64_t cost = 4 * channels + 100;
    parallel_ranges(threads, op.dst_desc.dims[0] * pixels, cost, [&](Range part, int) {
      const float* src = args.get(PS_ARG_SRC);
      float* dst = args.get(PS_ARG_DST) + part.begin * channels;
      for (int64_t i = part.begin; i < part.end; ++i, dst += channels) {
        sampler.takes_max()
            ? max_of_taps(sampler, i / pixels, i % pixels, src, dst, channels)
            : sum_taps(kernels, sampler, i / pixels, i % pixels, src, dst, channels);
      }
    });
  };
}

template <class Sampler>
Runner sample_elements(Request& request, const Kernels&) {
  auto& op = request.op<typename Sampler::Op>();
  resolve_row_major({&op.src_desc, &op.dst_desc});
  if (!Sampler::resolve_layouts(op) || !is_plain(op.src_desc)) return {};
  return [op, threads = request.threads](const Args& args) {
    const Sampler sampler(op, args);
    const Desc& dst = op.dst_desc;
    for_each_index(threads, dst, [&](const Index& at) {
      const int64_t pixel = dst.ndims == 3 ? at[2] : at[2] * dst.dims[3] + at[3];
      const int64_t channel = at[1] * stride(op.src_desc, 1);
      double result = sampler.takes_max() ? -INFINITY : 0;
      sampler.taps(at[0], pixel, [&](int64_t offset, double weight) {
        const double term = offset < 0 ? 0 : weight * args.get(PS_ARG_SRC)[offset + channel];
        result = binary_value(sampler.takes_max() ? ps_binary_max : ps_binary_add, result, term);
      });
      Tensor(args, PS_ARG_DST, dst).set(at, result);
    });
  };
}

}  // namespace primserve
