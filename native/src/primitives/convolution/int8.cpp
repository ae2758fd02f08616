// Direct int8 convolution, as a GEMM with a row for each output pixel.
#include "kernels/gemm_int8.h"
#include "primitives/convolution/convolution.h"
#include "primitives/convolution/int8_source.h"
#include "tensor/quantization.h"

namespace primserve {
namespace {

// A K group is four channels of a pixel. But an image has fewer, and usually comes as planes. Its
// K groups are then four pixels of a row, which needs no transposed copy, and no more of them.
bool resolve_planar(ps_convolution_desc_t& op, const Kernels& kernels, const Convolution& conv) {
  const Desc& src = op.src_desc;
  const WindowAxis& w = conv.window.axes[2];
  const WeightKind* kind = WeightKind::of(src, op.weights_desc);
  return kind && kind->is_quantized && !conv.grouped && conv.inputs < 4 &&
         conv.inputs <= w.kernel && w.spacing == 1 && src.format != ps_any &&
         is_contiguous(src, src.ndims - 1) &&
         resolve_packed(*kind, kernels, op.weights_desc, row_major(src.ndims), 0);
}

// Lists the K groups of a window. Returns false if there are too many.
bool add_k_runs(Int8Source& source, int64_t channels, bool is_planar) {
  const Window& window = source.window;
  const int64_t taps_in_run = is_planar ? window.axes[2].kernel : 1;
  for (int64_t plane = 0; plane < (is_planar ? channels : 1); ++plane) {
    for (int64_t tap = 0; tap < window.volume(); tap += taps_in_run) {
      if (!add_k_run(source.values, plane * source.channel_stride + window.tap(tap).offset,
                     is_planar ? taps_in_run : channels))
        return false;
    }
  }
  return true;
}

// With a short K, a call of the kernel takes several tiles' rows, or starting it would take longer
// than its sums.
GemmKernel with_tall_strips(GemmKernel kernel, const GemmShape& shape, int threads) {
  // These rows of A are read again for each panel, so they must stay in L1 beside it.
  constexpr int64_t kStripBytes = 8192;
  const int64_t tiles = shape.batch * ceil_div(shape.m, kernel.mr) * ceil_div(shape.n, kernel.nr);
  const int64_t rows =
      std::min({kStripBytes / (shape.k * kernel.a_bytes), int64_t{kMaxInt8Rows / 2},
                tiles / (threads * kTasksPerThread) * kernel.mr});
  kernel.mr *= int(std::max<int64_t>(rows / kernel.mr, 1));
  return kernel;
}

void point_to_windows(const Window& window, const void* src, Pixel at, int64_t count,
                      const void** pointers) {
  const WindowAxis& w = window.axes[2];
  while (count > 0) {
    const int64_t in_row = std::min(count, w.output - at.x);
    strided_rows(plus_bytes(src, window.corner(at).offset), w.stride * w.src_stride, {0, in_row},
                 pointers);
    window.advance(at, in_row);
    pointers += in_row, count -= in_row;
  }
}

}  // namespace

Runner plan_int8_convolution(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const bool is_planar = resolve_planar(op, kernels, Convolution(op));
  const auto epilogue = is_planar ? resolve_results(request) : resolve_activations(request);
  const Convolution conv(op);
  if (!epilogue || !is_8_bit(op.src_desc) || !(is_planar || resolve_panels(op, kernels)) ||
      conv.transposed || !resolve_algorithm(op, ps_convolution_direct))
    return {};
  auto source = stage_int8_source(request, op.src_desc, conv.window, is_planar,
                                  is_planar ? conv.window.axes[2].kernel : conv.inputs);
  if (!source || !add_k_runs(*source, conv.inputs, is_planar)) return {};

  const GemmShape shape{.batch = conv.groups,
                        .m = conv.window.batch * conv.window.output_pixels(),
                        .n = conv.outputs,
                        .taps = 1,
                        .k = std::ssize(source->values.k_offsets),
                        .whole_k = true,
                        .panel_stride = stride(op.weights_desc, conv.grouped)};
  const GemmKernel kernel = with_tall_strips(kernels.int8->gemm, shape, request.threads);
  const auto lda = conv.is_pointwise() ? row_stride(op.src_desc, op.src_desc, 1) : std::nullopt;
  return [=, source = *std::move(source), group_stride = stride(op.weights_desc, 0),
          threads = request.threads](const Args& args) {
    const StagedOperand& a = source.values;
    const void *src = a.read(args), *weights = args.get<void>(PS_ARG_WEIGHTS);
    const Epilogue bound = epilogue->bind(args);
    const auto operands = [&](int64_t group) {
      return GemmOperands{plus_bytes(src, group * conv.inputs), lda.value_or(0),
                          plus_bytes(weights, group * group_stride),
                          from(epilogue->output(args, bound), 0, group * conv.outputs),
                          a.k_groups()};
    };
    if (lda) return gemm(kernel, threads, shape, operands);
    gemm(kernel, threads, shape, operands,
         [&](const void* group, Range rows, Range, int, TileArgs& tile) {
           const Pixel at = source.window.output_pixel(rows.begin);
           point_to_windows(source.window, group, at, rows.size(), tile.a);
           if (is_planar) return;
           // A tile within one image row need not sum the kernel's rows that lie in the padding.
           const auto& [d, h, w] = conv.window.axes;
           const bool is_in_one_row = d.kernel == 1 && at.x + rows.size() <= w.output;
           const Range inside = is_in_one_row ? h.taps_inside(at.y) : Range{0, d.kernel * h.kernel};
           tile.k_groups.begin = inside.begin * w.kernel * a.k_run;
           tile.k_groups.end = inside.end * w.kernel * a.k_run;
         });
  };
}

}  // namespace primserve
