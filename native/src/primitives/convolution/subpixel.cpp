// Deconvolution whose kernel is its stride, the usual way to upsample. Each pixel of dst has a
// single tap, so a 1x1 convolution for each tap writes straight to its own pixels.
#include "platform/topology.h"
#include "primitives/convolution/convolution.h"

namespace primserve {
namespace {

class SubpixelDeconvolution {
 public:
  SubpixelDeconvolution(Request& request, const Kernels& kernels, const Convolution& conv,
                        const EpiloguePlan& epilogue, int64_t src_stride)
      : kernel_(&kernels.gemm->f32),
        threads_(request.threads),
        conv_(conv),
        epilogue_(epilogue),
        src_stride_(src_stride),
        group_stride_(stride(request.op<ps_convolution_desc_t>().weights_desc, 0)) {
    // A few outputs fill only part of a vector. The taps of a kernel row write neighbouring pixels,
    // so together they can be one GEMM with more columns.
    if (conv.outputs < kernel_->nr && epilogue.dst_stride() == conv.outputs &&
        !epilogue.has_column_operands()) {
      joined_ = conv.window.axes[2].kernel;
    }
    if (joined_ == 1) return;
    weights_ = request.reserve_scratch(gemms() * joined_floats());
    bias_ = request.reserve_scratch(cols());
  }

  void operator()(const Args& args) const {
    const auto& [d, h, w] = conv_.window.axes;
    Epilogue bound = epilogue_.bind(args);
    const float* weights = args.get(PS_ARG_WEIGHTS);
    GemmShape shape{conv_.window.batch * d.output * h.output * conv_.groups * gemms(), w.output,
                    cols(), 1, conv_.inputs};
    if (joined_ > 1) {
      weights = join_weights(weights, args.scratch(weights_));
      if (bound.bias) bound.bias = join_bias(bound.bias, args.scratch(bias_));
    } else {
      shape.panel_stride = conv_.window.volume() * tap_floats() * kFloatBytes;
    }
    const int64_t between_gemms = joined_ > 1 ? joined_floats() : tap_floats();
    gemm(*kernel_, threads_, shape, [&](int64_t batch) {
      const int64_t index = batch % gemms(), group = batch / gemms() % conv_.groups,
                    row = batch / gemms() / conv_.groups;
      const Place tap = conv_.window.tap(index * joined_);
      const int64_t plane = row / h.output * d.kernel + tap.z,
                    y = row % h.output * h.kernel + tap.y;
      Output out = from(epilogue_.output(args, bound), (plane * h.input + y) * w.input + tap.x,
                        group * conv_.outputs);
      out.stride *= w.kernel;
      return GemmOperands{
          args.get(PS_ARG_SRC) + row * w.output * src_stride_ + group * conv_.inputs,
          src_stride_ * kFloatBytes, weights + group * group_stride_ + index * between_gemms, out};
    });
  }

 private:
  int64_t gemms() const { return conv_.window.volume() / joined_; }  // for a row of src
  int64_t cols() const { return joined_ * conv_.outputs; }
  int64_t tap_floats() const { return conv_.inputs * kernel_->nr; }
  int64_t joined_floats() const { return ceil_div(cols(), kernel_->nr) * tap_floats(); }

  // From one panel for each tap, to the panels of each kernel row.
  const float* join_weights(const float* taps, float* joined) const {
    const int64_t nr = kernel_->nr;
    std::fill_n(joined, gemms() * joined_floats(), 0.f);
    for (int64_t tap = 0; tap < conv_.window.volume(); ++tap, taps += tap_floats()) {
      for (int64_t output = 0; output < conv_.outputs; ++output) {
        const int64_t col = tap % joined_ * conv_.outputs + output;
        float* const to = joined + tap / joined_ * joined_floats() + col / nr * tap_floats();
        for (int64_t k = 0; k < conv_.inputs; ++k) to[k * nr + col % nr] = taps[k * nr + output];
      }
    }
    return joined;
  }

  const float* join_bias(const float* bias, float* joined) const {
    for (int64_t tap = 0; tap < joined_; ++tap)
      std::copy_n(bias, conv_.outputs, joined + tap * conv_.outputs);
    return joined;
  }

  const GemmKernel* kernel_;
  int threads_;
  Convolution conv_;
  EpiloguePlan epilogue_;
  int64_t src_stride_, group_stride_;
  int64_t joined_ = 1;  // the taps in one GEMM
  int64_t weights_ = 0, bias_ = 0;
};

}  // namespace

Runner plan_subpixel_deconvolution(Request& request, const Kernels& kernels,
                                   const Convolution& conv, const EpiloguePlan& epilogue) {
  const auto& op = request.op<ps_convolution_desc_t>();
  const auto src_stride = row_stride(op.src_desc, op.src_desc, 1);
  const auto tiles_dst = [](const WindowAxis& a) {
    return a.kernel == a.stride && a.spacing == 1 && a.pad == 0 && a.input == a.output * a.stride;
  };
  // An epilogue finds the rows of its operands only for neighbouring pixels.
  if (!src_stride || !std::ranges::all_of(conv.window.axes, tiles_dst) ||
      epilogue.has_row_operands())
    return {};
  // Every row of src reads all the weights, so it should fill a tile, and they should stay in L2.
  if (conv.window.axes[2].output < kernels.gemm->f32.mr ||
      byte_size(op.weights_desc) > l2_bytes() / 2)
    return {};
  return SubpixelDeconvolution(request, kernels, conv, epilogue, *src_stride);
}

}  // namespace primserve
