#include "primitives/pooling/pooling.h"

#include "gemm/epilogue.h"
#include "kernels/window.h"
#include "tensor/channel_windows.h"
#include "tensor/quantization.h"
#include "tensor/stencil.h"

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
  const int64_t channels = pooling.src.dims[1];
  return [stencil = Stencil(request, listed_taps(pooling.window, number), pooling.src), channels,
          scratch = PerThread<>(request, channels), dst_stride = pooling.dst_stride,
          &kernels](const Args& args) {
    Winner* workspace = args.get<Winner>(PS_ARG_WORKSPACE);
    const auto pixel = [&](const WindowRun& run, int thread) {
      float* numbers = scratch.of(args, thread);
      kernels.window->pool_winners(run, numbers);
      std::transform(numbers, numbers + channels, workspace + run.out.row * channels,
                     [](float number) { return Winner(int32_t(number)); });
    };
    stencil.run(args, args.get(PS_ARG_SRC), {args.get(PS_ARG_DST), dst_stride, nullptr, 0, 0},
                pixel, std::plus());
  };
}

// Scalar, since one addition for each output is less work than a vector operation for each tap.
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
      for (Pixel out = {}; out.n == 0; window.advance(out), dy += dst_stride, winners += channels) {
        if (!d.taps_inside(out.z).size() || !h.taps_inside(out.y).size() ||
            !w.taps_inside(out.x).size())
          continue;
        const int64_t origin = window.corner(out).offset;
        for (int64_t c = own.begin; c < own.end; ++c) {
          // A workspace that no forward pass wrote must not lead outside the image.
          const size_t tap = winners[c];
          const uint64_t at = tap < offsets.size() ? origin + offsets[tap] : span;
          if (at < span) image[at + c * src_step] += dy[c * dst_step];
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

float divisor(ps_alg_kind_t alg, const Window& window, const WindowRun& run) {
  return float(std::max<int64_t>(
      alg == ps_pooling_avg_include_padding ? window.volume() : run.tap_count, 1));
}

// Floats number the taps exactly up to here.
constexpr int64_t kMostTaps = 1 << 24;

}  // namespace

Runner Pooling::forward(Request& request, const Kernels& kernels) const {
  if (winner_type == ps_u8) return find_winners<uint8_t>(*this, request, kernels);
  if (winner_type == ps_s32)
    return window.volume() <= kMostTaps ? find_winners<int32_t>(*this, request, kernels) : Runner();
  return [windows = ChannelWindows(request, window, src.dims[1]), window = window, alg = alg,
          dst_stride = dst_stride, &kernels](const Args& args) {
    const Output out{args.get(PS_ARG_DST), dst_stride, nullptr, 0, 0};
    if (alg == ps_pooling_max) return windows.run(args, nullptr, out, kernels.window->pool_max);
    const auto average = [&](WindowRun& run) {
      Epilogue divide = {};
      divide.scale = 1 / divisor(alg, window, run);
      run.out.epilogue = &divide;
      kernels.window->pool_sum(run);
    };
    windows.run(args, nullptr, out, average);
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
  return
      [stencil = Stencil(request, axes, dst), channels = src.dims[1], &kernels](const Args& args) {
        stencil.weighted_sum(kernels, args, args.get(PS_ARG_DIFF_DST),
                             {args.get(PS_ARG_DIFF_SRC), channels, nullptr, 0, 0});
      };
}

Runner plan_int8_pooling(Request& request, const Kernels& kernels) {
  // A sum becomes a float, which is exact up to 2^24: this many values of 255.
  constexpr int64_t kMaxTaps = 65536;
  auto& op = request.op<ps_pooling_desc_t>();
  const bool has_workspace = op.alg_kind == ps_pooling_max && op.prop_kind == ps_forward_training;
  if (!is_8_bit(op.src_desc) || op.dst_desc.data_type == ps_s32 || has_workspace) return {};
  resolve_layout(op.src_desc, channels_last(op.src_desc.ndims));
  resolve_layout(op.dst_desc, channels_last(op.dst_desc.ndims));
  const auto epilogue = EpiloguePlan::make(request.attr, op.src_desc, {}, op.dst_desc, 1);
  const Window window(op, op.kernel);
  if (!epilogue || !is_contiguous(op.src_desc, 1) || window.volume() > kMaxTaps) return {};
  return [=, &kernels, alg = op.alg_kind,
          windows = ChannelWindows(request, window, op.src_desc.dims[1])](const Args& args) {
    const Epilogue bound = epilogue->bind(args);
    const Output out = epilogue->output(args, bound);
    if (alg == ps_pooling_max) return windows.run(args, nullptr, out, kernels.window->pool_max);
    windows.run(args, nullptr, out, [&](WindowRun& run) {
      // Unlike a multiplication by the reciprocal, a division keeps a half exact.
      const float cells = divisor(alg, window, run);
      Epilogue divide = bound;
      divide.post_ops[divide.post_op_count++] = {ps_binary_div, 0, 0, 1, {&cells, false}, 0};
      run.out.epilogue = &divide;
      kernels.window->pool_sum(run);
    });
  };
}

}  // namespace primserve
