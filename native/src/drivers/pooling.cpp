#include "drivers/pooling.h"

#include "drivers/channel_windows.h"
#include "drivers/stencil.h"

namespace primserve {
namespace {

// The taps inside the input for each spatial axis, with weight(axis, output, tap).
template <class Weight>
std::vector<AxisTaps> listed_taps(const Window& window, Weight weight) {
  std::vector<AxisTaps> axes;
  for (int i = 3 - window.rank; i < 3; ++i) {
    const WindowAxis& axis = window.axes[i];
    AxisTaps& taps = axes.emplace_back(axis.output);
    for (int64_t out = 0; out < axis.output; ++out) {
      const Range inside = axis.taps_inside(out);
      for (int64_t tap = inside.begin; tap < inside.end; ++tap)
        taps[out].push_back({axis.input_at(out, tap), double(weight(i, out, tap))});
    }
  }
  return axes;
}

// The weights are the taps' numbers, which the kernel hands back.
template <class Winner>
Runner find_winners(const Pooling& pooling, Request& request, const Kernels& kernels) {
  const WindowAxis* axes = pooling.window.axes;
  const int64_t steps[] = {axes[1].kernel * axes[2].kernel, axes[2].kernel, 1};
  const auto number = [&](int axis, int64_t, int64_t tap) { return tap * steps[axis]; };
  const int64_t channels = pooling.src.dims[1], room = round_up(channels, kAlignment);
  return [stencil = Stencil(request, listed_taps(pooling.window, number), pooling.src), channels,
          room, scratch = request.reserve_scratch(room * request.threads),
          dst_stride = pooling.dst_stride, &kernels](const Args& args) {
    Winner* workspace = args.get<Winner>(PS_ARG_WORKSPACE);
    const auto pixel = [&](const WindowRun& run, int thread) {
      float* numbers = args.scratch(scratch) + thread * room;
      kernels.pool_winners(run, numbers);
      std::transform(numbers, numbers + channels, workspace + run.out.row * channels,
                     [](float number) { return Winner(int32_t(number)); });
    };
    stencil.run(args, args.get(PS_ARG_SRC), {args.get(PS_ARG_DST), dst_stride, nullptr, 0, 0},
                pixel, std::plus());
  };
}

// One addition for each output is less work than a vector operation for each of its taps.
template <class Winner>
Runner return_to_winners(const Pooling& pooling, int threads) {
  std::vector<int64_t> offsets;
  for (int64_t tap = 0; tap < pooling.window.volume(); ++tap)
    offsets.push_back(pooling.window.tap(tap).offset);
  const int64_t channels = pooling.src.dims[1], size = element_count(pooling.src, 1),
                pixels = pooling.window.output_pixels();
  const bool planar = pooling.planar;
  // Steps between channels, and the reach of one channel's pixels.
  const int64_t src_step = planar ? element_count(pooling.src, 2) : 1,
                dst_step = planar ? pixels : 1;
  const uint64_t span = planar ? src_step : size;
  return [=, window = pooling.window, dst_stride = pooling.dst_stride](const Args& args) {
    const float* diff_dst = args.get(PS_ARG_DIFF_DST);
    const Winner* workspace = args.get<Winner>(PS_ARG_WORKSPACE);
    float* diff_src = args.get(PS_ARG_DIFF_SRC);
    const auto scatter = [&](int64_t n, Range own) {
      const auto& [d, h, w] = window.axes;
      float* image = diff_src + n * size;
      if (planar || own.size() == channels) {
        std::fill_n(image + own.begin * src_step, size / channels * own.size(), 0.f);
      } else {
        for (int64_t at = own.begin; at < size; at += channels)
          std::fill_n(image + at, own.size(), 0.f);
      }
      const float* dy = diff_dst + n * pixels * (planar ? channels : dst_stride);
      const Winner* winners = workspace + n * pixels * channels;
      for (int64_t line = 0; line < d.output * h.output; ++line) {
        const int64_t z = line / h.output, y = line % h.output;
        const bool has_taps = d.taps_inside(z).size() && h.taps_inside(y).size();
        const int64_t row = d.input_at(z, 0) * d.src_stride + h.input_at(y, 0) * h.src_stride;
        for (int64_t x = 0; x < w.output; ++x, dy += dst_stride, winners += channels) {
          if (!has_taps || !w.taps_inside(x).size()) continue;
          const int64_t origin = row + w.input_at(x, 0) * w.src_stride;
          for (int64_t c = own.begin; c < own.end; ++c) {
            // A workspace that no forward pass wrote must not lead outside the image.
            const size_t tap = winners[c];
            const uint64_t at = tap < offsets.size() ? origin + offsets[tap] : span;
            if (at < span) image[at + c * src_step] += dy[c * dst_step];
          }
        }
      }
    };
    // Windows overlap, so threads share out images, and channels by the cache line.
    constexpr int64_t kBlock = kAlignment / sizeof(float);
    const int64_t blocks = ceil_div(channels, kBlock);
    parallel_ranges(threads, window.batch * blocks, size / blocks, [&](Range part, int) {
      for (int64_t n = part.begin / blocks; n * blocks < part.end; ++n) {
        const Range own = {std::max<int64_t>(part.begin - n * blocks, 0) * kBlock,
                           std::min((part.end - n * blocks) * kBlock, channels)};
        // The rows of many planes would not stay in L1 together.
        const int64_t step = planar ? kBlock : channels;
        for (int64_t c = own.begin; c < own.end; c += step)
          scatter(n, {c, std::min(c + step, own.end)});
      }
    });
  };
}

// Floats number the taps exactly up to here.
constexpr int64_t kMostTaps = 1 << 24;

}  // namespace

Runner Pooling::forward(Request& request, const Kernels& kernels) const {
  if (winner_type == ps_u8) return find_winners<uint8_t>(*this, request, kernels);
  if (winner_type == ps_s32)
    return window.volume() <= kMostTaps ? find_winners<int32_t>(*this, request, kernels) : Runner();
  return [windows = ChannelWindows(request, window, src.dims[1]), volume = window.volume(),
          alg = alg, dst_stride = dst_stride, &kernels](const Args& args) {
    const Output out{args.get(PS_ARG_DST), dst_stride, nullptr, 0, 0};
    if (alg == ps_pooling_max) return windows.run(args, nullptr, out, kernels.pool_max);
    const auto average = [&](WindowRun& run) {
      const int64_t cells = alg == ps_pooling_avg_include_padding ? volume : run.tap_count;
      Epilogue divide = {};
      divide.scale = 1 / float(std::max<int64_t>(cells, 1));
      run.out.epilogue = &divide;
      kernels.pool_sum(run);
    };
    windows.run(args, nullptr, out, std::cref(average));
  };
}

Runner Pooling::backward(Request& request, const Kernels& kernels) const {
  if (winner_type == ps_u8) return return_to_winners<uint8_t>(*this, request.threads);
  if (winner_type == ps_s32)
    return window.volume() <= kMostTaps ? return_to_winners<int32_t>(*this, request.threads)
                                        : Runner();
  std::vector<AxisTaps> axes = listed_taps(window, [&](int i, int64_t out, int64_t) {
    const WindowAxis& axis = window.axes[i];
    return 1 / double(alg == ps_pooling_avg_include_padding ? axis.kernel
                                                            : axis.taps_inside(out).size());
  });
  for (int i = 0; i < window.rank; ++i) axes[i] = transposed(axes[i], src.dims[2 + i]);
  return [stencil = Stencil(request, axes, dst), &kernels](const Args& args) {
    stencil.blend(kernels, args, args.get(PS_ARG_DIFF_DST), args.get(PS_ARG_DIFF_SRC));
  };
}

}  // namespace primserve
