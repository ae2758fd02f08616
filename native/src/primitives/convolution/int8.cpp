// int8 convolution. The kernel finds every K group of a window at a fixed offset from its corner,
// so a source with padding is first copied to the scratchpad with that padding written out.
#include "kernels/gemm_int8.h"
#include "primitives/convolution/convolution.h"

namespace primserve {
namespace {

// A copy this many times as large as the source and all its windows is nearly all padding.
constexpr double kMostWaste = 64;

// How far the windows reach along an axis, counted from the start of the padding.
int64_t padded_size(const WindowAxis& axis) {
  return axis.pad + axis.input_at(axis.output - 1, axis.kernel - 1) + 1;
}

// The same windows over a dense copy that includes the padding.
Window over_padded_copy(Window window, int64_t channels) {
  window.batch_stride = channels;
  for (int i = 2; i >= 0; --i) {
    WindowAxis& axis = window.axes[i];
    axis.input = padded_size(axis);
    axis.pad = 0;
    axis.src_stride = std::exchange(window.batch_stride, window.batch_stride * axis.input);
  }
  return window;
}

// The padding holds the zero point.
StagedOperand stage_padded(Request& request, const Desc& src, const Window& window,
                           const Window& padded) {
  const int64_t channels = src.dims[1], width = padded.axes[2].input,
                size = padded.batch * padded.batch_stride;
  const int64_t scratch = request.reserve_scratch<uint8_t>(size + kInt8Overread);
  return {
      src, [=, type = src.data_type, threads = request.threads](const Args& args) {
        const auto& [d, h, w] = window.axes;
        const uint8_t *from = args.get<uint8_t>(PS_ARG_SRC),
                      *zero_point = args.get<uint8_t>(PS_ARG_ZERO_POINTS + PS_ARG_SRC);
        const int zero = (zero_point ? *zero_point : 0) ^ (type == ps_s8 ? 128 : 0);
        const int64_t before = std::min(w.pad, width);
        parallel_ranges(threads, size / (width * channels), width * channels, [&](Range rows, int) {
          for (int64_t row = rows.begin; row < rows.end; ++row) {
            const Pixel at = padded.input_pixel(row * width);
            const int64_t z = at.z - window.axes[0].pad, y = at.y - window.axes[1].pad;
            const int64_t inside =
                d.contains(z) && h.contains(y) ? std::min(w.input, width - before) : 0;
            const int64_t first = at.n * window.batch_stride + z * d.src_stride + y * h.src_stride;
            uint8_t* const to = args.scratch<uint8_t>(scratch) + (row * width + before) * channels;
            std::memset(to - before * channels, zero, before * channels);
            for (int64_t x = 0, adjacent = w.src_stride == channels ? inside : 1; x < inside;
                 x += adjacent) {
              copy_as_u8(type, from + first + x * w.src_stride, adjacent * channels,
                         to + x * channels);
            }
            std::memset(to + inside * channels, zero, (width - before - inside) * channels);
          }
        });
        return args.scratch<void>(scratch);
      }};
}

}  // namespace

Runner plan_int8_convolution(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto epilogue = resolve_activations(request);
  const WeightKind* kind = resolve_panels(op, kernels);
  const Convolution conv(op);
  if (!epilogue || !kind || !kind->is_quantized || conv.transposed ||
      !resolve_algorithm(op, ps_convolution_direct))
    return {};

  const Desc& src = op.src_desc;
  bool is_padded = false;
  double pixels = 1;
  for (const WindowAxis& axis : conv.window.axes) {
    is_padded |= axis.pad || padded_size(axis) > axis.input;
    pixels *= double(padded_size(axis));
  }
  const double taps = double(conv.window.output_pixels()) * double(conv.window.volume());
  if (pixels > kMostWaste * (double(element_count(src, 2)) + taps)) return {};
  const Window window = is_padded ? over_padded_copy(conv.window, src.dims[1]) : conv.window;
  StagedOperand a = is_padded ? stage_padded(request, src, conv.window, window)
                              : stage_as_u8(request, src, conv.inputs);
  for (int64_t tap = 0; tap < window.volume(); ++tap) {
    if (!add_k_run(a, window.tap(tap).offset, conv.inputs)) return {};
  }

  const GemmShape shape{
      conv.groups, window.batch * window.output_pixels(), conv.outputs, 1, std::ssize(a.k_offsets),
      true,        stride(op.weights_desc, conv.grouped)};
  const auto lda = conv.is_pointwise() ? row_stride(src, src, 1) : std::nullopt;
  return [=, &kernels, group_stride = stride(op.weights_desc, 0),
          threads = request.threads](const Args& args) {
    const void *source = a.read(args), *weights = args.get<void>(PS_ARG_WEIGHTS);
    const Epilogue bound = epilogue->bind(args);
    const auto operands = [&](int64_t group) {
      return GemmOperands{plus_bytes(source, group * conv.inputs), lda.value_or(0),
                          plus_bytes(weights, group * group_stride),
                          from(epilogue->output(args, bound), 0, group * conv.outputs),
                          a.k_groups()};
    };
    if (lda) return gemm(kernels.int8->gemm, threads, shape, operands);
    gemm(kernels.int8->gemm, threads, shape, operands,
         [&](const void* group, Range rows, Range, int, TileArgs& tile) {
           const auto& [d, h, w] = conv.window.axes;
           Pixel at = window.output_pixel(rows.begin);
           // A tile within one image row need not sum the kernel's rows that lie in the padding.
           const bool is_in_one_row = d.kernel == 1 && at.x + rows.size() <= w.output;
           const Range inside = is_in_one_row ? h.taps_inside(at.y) : Range{0, d.kernel * h.kernel};
           tile.k_groups.begin = inside.begin * w.kernel * a.k_run;
           tile.k_groups.end = inside.end * w.kernel * a.k_run;
           for (int row = 0; row < rows.size(); ++row, window.advance(at))
             tile.a[row] = plus_bytes(group, window.corner(at).offset);
         });
  };
}

}  // namespace primserve
