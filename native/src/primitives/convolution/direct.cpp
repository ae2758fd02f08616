// Direct convolution as an indirect GEMM: a row for each output pixel, whose taps are read in
// place.
#include "kernels/gemm.h"
#include "platform/scratch.h"
#include "primitives/convolution/convolution.h"

namespace primserve {
namespace {

// A tap of fewer channels than this spends too much of its time on changing pointers.
constexpr int64_t kShortTap = 32;

class DirectConvolution {
 public:
  // With `joins_taps`, a whole row of the window counts as one tap.
  DirectConvolution(Request& request, const GemmKernel& kernel, const Convolution& conv,
                    const EpiloguePlan& epilogue, const GemmShape& shape, bool joins_taps)
      : kernel_(kernel),
        threads_(request.threads),
        conv_(conv),
        epilogue_(epilogue),
        shape_(shape),
        joins_taps_(joins_taps),
        zeros_(shape.k) {
    const auto& op = request.op<ps_convolution_desc_t>();
    group_bytes_ = stride(op.weights_desc, 0) * size_of(op.weights_desc.data_type);
    if (conv.is_pointwise()) lda_ = row_stride(op.src_desc, op.src_desc, 1);
    for (int64_t tap = 0; tap < shape.taps; ++tap)
      taps_.push_back(conv.window.tap(tap * (shape.k / conv.inputs)));
    if (conv.transposed) std::ranges::reverse(taps_);
    for (int axis = 0; axis < 3; ++axis) interior_[axis] = conv.window.axes[axis].interior();
    const int64_t taps = shape.whole_k ? shape.taps : std::min<int64_t>(shape.taps, kMaxTileTaps);
    if (joins_taps) edges_ = {request, taps * kernel.mr * shape.k};
    if (taps > kMaxTileTaps) long_table_ = {request, taps * kernel.mr};
  }

  void operator()(const Args& args) const {
    const Epilogue bound = epilogue_.bind(args);
    const WindowAxis& w = conv_.window.axes[2];
    const auto operands = [&](int64_t group) {
      return GemmOperands{args.get(PS_ARG_SRC) + group * conv_.inputs,
                          lda_.value_or(w.stride * w.src_stride) * kFloatBytes,
                          plus_bytes(args.get<void>(PS_ARG_WEIGHTS), group * group_bytes_),
                          from(epilogue_.output(args, bound), 0, group * conv_.outputs)};
    };
    if (lda_) return gemm(kernel_, threads_, shape_, operands);
    gemm(kernel_, threads_, shape_, operands,
         [&](const void* src, Range rows, Range taps, int thread, TileArgs& tile) {
           if (taps.size() > kMaxTileTaps) tile.a = long_table_.of(args, thread);
           locate(static_cast<const float*>(src), rows, taps, edges_.of(args, thread), tile.a);
         });
  }

 private:
  bool is_interior(int axis, int64_t at) const {
    return at >= interior_[axis].begin && at < interior_[axis].end;
  }

  void locate(const float* src, Range rows, Range taps, float* edge, const void** pointers) const {
    const Window& window = conv_.window;
    const WindowAxis& w = window.axes[2];
    const int mr = kernel_.mr;
    Pixel at = window.output_pixel(rows.begin);
    if (is_interior(0, at.z) && is_interior(1, at.y) && is_interior(2, at.x) &&
        is_interior(2, at.x + rows.size() - 1)) {
      // Most tiles lie in one image row, clear of the padding.
      const float* first = src + window.corner(at).offset;
      const int64_t step = w.stride * w.src_stride;
      for (int64_t t = taps.begin; t < taps.end; ++t, pointers += mr) {
        const float* tap = first + taps_[t].offset;
        for (int64_t row = 0; row < kMaxMr && row < rows.size(); ++row)
          pointers[row] = tap + row * step;
      }
      return;
    }
    for (int64_t row = 0; row < rows.size(); ++row, window.advance(at)) {
      const Place corner = window.corner(at);
      const bool is_whole_row = is_interior(2, at.x),
                 is_whole = is_whole_row && is_interior(1, at.y) && is_interior(0, at.z);
      const void** slot = pointers + row;
      for (int64_t t = taps.begin; t < taps.end; ++t, slot += mr) {
        const Place& tap = taps_[t];
        if (!is_whole &&
            !(joins_taps_ ? window.contains_row(corner, tap) : window.contains(corner, tap))) {
          *slot = zeros_.data();
        } else if (!is_whole_row && joins_taps_) {
          const Range inside = w.taps_inside(at.x);
          const int64_t first = inside.begin * conv_.inputs;
          std::fill_n(edge, shape_.k, 0.f);
          if (inside.size())
            std::copy_n(src + (corner.offset + tap.offset + first), inside.size() * conv_.inputs,
                        edge + first);
          *slot = std::exchange(edge, edge + shape_.k);
        } else {
          *slot = src + (corner.offset + tap.offset);
        }
      }
    }
  }

  GemmKernel kernel_;
  int threads_;
  Convolution conv_;
  EpiloguePlan epilogue_;
  GemmShape shape_;
  bool joins_taps_;
  int64_t group_bytes_;         // of the weights
  std::optional<int64_t> lda_;  // if the source is a strided matrix
  std::vector<Place> taps_;
  Range interior_[3];
  std::vector<float> zeros_;  // what taps in the padding read
  PerThread<> edges_;         // copies of joined taps that are partly in the padding
  // Row pointers, where K cannot be cut and has more taps than the driver's own table.
  PerThread<const void*> long_table_;
};

}  // namespace

Runner plan_gemm_convolution(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto epilogue = resolve_activations(request);
  const WeightKind* kind = resolve_panels(op, kernels);
  Convolution conv(op);
  if (!epilogue || !kind || kind->is_quantized || !resolve_algorithm(op, ps_convolution_direct))
    return {};
  if (conv.transposed && kind->type != ps_f32) return {};
  if (conv.transposed && !conv.mirror(op.src_desc)) {
    const Runner subpixel = plan_subpixel_deconvolution(request, kernels, conv, *epilogue);
    return subpixel ? subpixel : plan_gemm_deconvolution(request, kernels, conv, *epilogue);
  }

  const Window& window = conv.window;
  const WindowAxis& w = window.axes[2];
  const bool joins_taps =
      !conv.transposed && conv.inputs < kShortTap && w.spacing == 1 && w.src_stride == conv.inputs;
  const int64_t joined = joins_taps ? w.kernel : 1;
  const GemmShape shape{conv.groups,          window.batch * window.output_pixels(),
                        conv.outputs,         window.volume() / joined,
                        conv.inputs * joined, epilogue->needs_whole_k()};
  return DirectConvolution(request, kind->kernel(kernels), conv, *epilogue, shape, joins_taps);
}

}  // namespace primserve
