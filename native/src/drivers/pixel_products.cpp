// Direct convolution on the f32 tile, which reads each tap of each pixel in place.
#include "drivers/convolution.h"
#include "drivers/gemm.h"

namespace primserve {
namespace {

// Sums shorter than this spend too much of their time changing pointers.
constexpr int64_t kShortDepth = 32;

// A convolution as a matrix product with one row per output pixel, and one product per group.
struct PixelProduct {
  void operator()(const Args& args) const;

  const Kernels* kernels;
  int threads;
  Convolution conv;
  EpiloguePlan epilogue;
  GemmShape shape;
  int64_t group_stride;  // of the weights
  // With few channels, a whole row of the window counts as one tap.
  bool joins_rows;
  // Set if output pixel p reads just the input at p times this.
  std::optional<int64_t> pointwise_stride = {};
  std::vector<Place> taps = {};
  std::vector<float> zeros = {};  // what taps in the padding read
  int64_t edges_per_thread = 0;
  int64_t edges = 0;  // scratch for joined rows that are partly in the padding
};

class Pixels final : public GemmOperands {
 public:
  Pixels(const PixelProduct& product, const Args& args)
      : p_(product),
        src_(args.get(PS_ARG_SRC)),
        weights_(args.get(PS_ARG_WEIGHTS)),
        dst_(args.get(PS_ARG_DST)),
        edges_(args.scratch(product.edges)),
        epilogue_(product.epilogue.bind(args)) {
    for (int axis = 0; axis < 3; ++axis) interior_[axis] = p_.conv.window.axes[axis].interior();
  }

  const float* panels(int64_t group) const override {
    return advanced(weights_, group * p_.group_stride, size_of(p_.shape.weights));
  }

  Output output(int64_t group) const override {
    const int64_t col = group * p_.conv.outputs;
    return {dst_ + col, p_.epilogue.dst_stride(), &epilogue_, 0, col};
  }

  void locate(int64_t group, Range rows, Range taps, int thread,
              const float** pointers) const override {
    const float* src = src_ + group * p_.conv.inputs;
    if (p_.pointwise_stride) {
      for (int64_t row = rows.begin; row < rows.end; ++row)
        *pointers++ = src + row * *p_.pointwise_stride;
      return;
    }
    const Window& window = p_.conv.window;
    const WindowAxis &d = window.axes[0], &h = window.axes[1], &w = window.axes[2];
    const int64_t line = rows.begin / w.output, plane = line / h.output;
    int64_t x = rows.begin % w.output, y = line % h.output, z = plane % d.output,
            n = plane / d.output;
    float* edge = edges_ + thread * p_.edges_per_thread;
    const int tile_rows = p_.kernels->tile_rows;
    if (is_interior(0, z) && is_interior(1, y) && is_interior(2, x) &&
        is_interior(2, x + rows.size() - 1)) {
      // Most strips lie along one line, clear of the padding.
      const float* first = src + corner_of(n, z, y, x);
      const int64_t step = w.stride * w.src_stride;
      for (int64_t t = taps.begin; t < taps.end; ++t, pointers += tile_rows) {
        const float* tap = first + p_.taps[t].offset;
        for (int64_t row = 0; row < kMaxTileRows && row < rows.size(); ++row)
          pointers[row] = tap + row * step;
      }
      return;
    }
    for (int64_t row = 0; row < rows.size(); ++row) {
      const int64_t iz = d.input_at(z, 0), iy = h.input_at(y, 0), ix = w.input_at(x, 0);
      const int64_t corner = corner_of(n, z, y, x);
      const bool whole_row = is_interior(2, x),
                 whole = whole_row && is_interior(1, y) && is_interior(0, z);
      const float** slot = pointers + row;
      for (int64_t t = taps.begin; t < taps.end; ++t, slot += tile_rows) {
        const Place& tap = p_.taps[t];
        if (!whole && !(d.contains(iz + tap.z) && h.contains(iy + tap.y) &&
                        (p_.joins_rows || w.contains(ix + tap.x)))) {
          *slot = p_.zeros.data();
        } else if (!whole_row && p_.joins_rows) {
          *slot = pad_row(src, corner + tap.offset, w.taps_inside(x), edge);
          edge += p_.shape.depth;
        } else {
          *slot = src + (corner + tap.offset);
        }
      }
      if (++x < w.output) continue;
      if (x = 0; ++y < h.output) continue;
      if (y = 0; ++z < d.output) continue;
      z = 0;
      ++n;
    }
  }

 private:
  // The offset of an output's window, which may begin in the padding.
  int64_t corner_of(int64_t n, int64_t z, int64_t y, int64_t x) const {
    const Window& window = p_.conv.window;
    const auto along = [&](int axis, int64_t at) {
      return window.axes[axis].input_at(at, 0) * window.axes[axis].src_stride;
    };
    return n * window.batch_stride + along(0, z) + along(1, y) + along(2, x);
  }

  bool is_interior(int axis, int64_t at) const {
    return at >= interior_[axis].begin && at < interior_[axis].end;
  }

  const float* pad_row(const float* src, int64_t offset, Range inside, float* edge) const {
    const int64_t channels = p_.conv.inputs, first = inside.begin * channels;
    std::fill_n(edge, p_.shape.depth, 0.f);
    if (inside.size()) std::copy_n(src + (offset + first), inside.size() * channels, edge + first);
    return edge;
  }

  const PixelProduct& p_;
  const float* src_;
  const float* weights_;
  float* dst_;
  float* edges_;
  Epilogue epilogue_;
  Range interior_[3];
};

void PixelProduct::operator()(const Args& args) const {
  gemm(*kernels, threads, shape, Pixels(*this, args));
}

}  // namespace

Runner plan_gemm_convolution(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto epilogue = settle_activations(request, op.primitive_kind == ps_convolution);
  Convolution conv(op);
  if (!epilogue || !settle_algorithm(op, ps_convolution_direct)) return {};
  if (!settle_panels(op.weights_desc, conv.grouped, kernels)) return {};
  if (conv.transposed && !conv.mirror(op.src_desc))
    return plan_gemm_deconvolution(request, kernels, conv, *epilogue);

  const Window& window = conv.window;
  const WindowAxis& w = window.axes[2];
  const bool joins_rows = !conv.transposed && conv.inputs < kShortDepth && w.spacing == 1 &&
                          w.src_stride == conv.inputs;
  const int64_t joined = joins_rows ? w.kernel : 1;
  const GemmShape shape{conv.groups,          window.batch * window.output_pixels(),
                        conv.outputs,         window.volume() / joined,
                        conv.inputs * joined, epilogue->reads_dst()};
  if (shape.whole_sums && shape.taps > kMaxStripTaps) {
    return conv.transposed ? plan_gemm_deconvolution(request, kernels, Convolution(op), *epilogue)
                           : Runner{};
  }

  PixelProduct product{
      &kernels, request.threads, conv, *epilogue, shape, stride(op.weights_desc, 0), joins_rows};
  product.shape.weights = op.weights_desc.data_type;
  if (conv.is_pointwise()) product.pointwise_stride = row_stride(op.src_desc, op.src_desc, 1);
  for (int64_t tap = 0; tap < window.volume(); tap += joined)
    product.taps.push_back(window.tap(tap));
  if (conv.transposed) std::ranges::reverse(product.taps);
  product.zeros.resize(shape.depth);
  if (joins_rows) {
    const int64_t strip_taps = std::min<int64_t>(shape.taps, kMaxStripTaps);
    product.edges_per_thread = round_up(strip_taps * kernels.tile_rows * shape.depth, kAlignment);
    product.edges = request.reserve_scratch(product.edges_per_thread * request.threads);
  }
  return product;
}

}  // namespace primserve
