// Depthwise convolution.
#include "kernels/depthwise.h"

#include "platform/scratch.h"
#include "platform/topology.h"
#include "primitives/convolution/convolution.h"

namespace primserve {
namespace {

// Cuts the output into runs for the sliding kernel.
class SlidingDepthwise {
 public:
  SlidingDepthwise(Request& request, const Kernels& kernels, const Convolution& conv,
                   const EpiloguePlan& epilogue)
      : kernels_(&kernels),
        threads_(request.threads),
        window_(conv.window),
        channels_(conv.groups),
        epilogue_(epilogue),
        tiles_across_(ceil_div(width().output, kSlidingPixels)),
        tiles_(window_.batch * (window_.output_pixels() / width().output) * tiles_across_),
        slices_(few_parts(threads_, tiles_, 1, ceil_div(channels_, kSliceUnit))) {
    const auto& [d, h, w] = window_.axes;
    rows_ = {request, std::min(d.kernel, d.input) * std::min(h.kernel, h.input)};
    // Prefetching doubles the speed on a source beyond L2, and costs a tenth on one within it.
    const Desc& src = request.op<ps_convolution_desc_t>().src_desc;
    prefetches_ = element_count(src) * kFloatBytes > l2_bytes() * 2 / 3;
  }

  void operator()(const Args& args) const {
    const Epilogue bound = epilogue_.bind(args);
    const Output out = epilogue_.output(args, bound);
    // A tap takes about an eighth as long as moving its element.
    const int64_t cost = kSlidingPixels * channels_ / slices_ * (1 + window_.volume() / 8);
    parallel_ranges(threads_, tiles_ * slices_, cost, [&](Range part, int thread) {
      for (int64_t slice = part.begin / tiles_; slice * tiles_ < part.end; ++slice) {
        const Range units = split(ceil_div(channels_, kSliceUnit), slices_, slice);
        compute(args, out,
                {std::max<int64_t>(part.begin - slice * tiles_, 0),
                 std::min(part.end - slice * tiles_, tiles_)},
                {units.begin * kSliceUnit, std::min(channels_, units.end * kSliceUnit)},
                rows_.of(args, thread));
      }
    });
  }

 private:
  // Threads share the channels of a small image in multiples of this, which are whole cache lines
  // and whole tiles.
  static constexpr int64_t kSliceUnit = 64;

  const WindowAxis& width() const { return window_.axes[2]; }

  void compute(const Args& args, const Output& out, Range tiles, Range channels, Tap* rows) const {
    const auto& [d, h, w] = window_.axes;
    const float *src = args.get(PS_ARG_SRC) + channels.begin,
                *weights = args.get(PS_ARG_WEIGHTS) + channels.begin;
    const auto first_pixel = [&](int64_t tile) {
      return tile / tiles_across_ * width().output + tile % tiles_across_ * kSlidingPixels;
    };
    const int64_t end = first_pixel(tiles.end);
    Pixel at = window_.output_pixel(first_pixel(tiles.begin));
    for (int64_t pixel = first_pixel(tiles.begin); pixel < end;) {
      const Range zs = d.taps_inside(at.z), ys = h.taps_inside(at.y);
      Tap* row = rows;
      for (int64_t kz = zs.begin; kz < zs.end; ++kz) {
        for (int64_t ky = ys.begin; ky < ys.end; ++ky) {
          *row++ = {src + at.n * window_.batch_stride + d.input_at(at.z, kz) * d.src_stride +
                        h.input_at(at.y, ky) * h.src_stride,
                    weights + (kz * h.kernel + ky) * w.kernel * channels_};
        }
      }
      const int64_t pixels = std::min(w.output - at.x, end - pixel);
      kernels_->depthwise->slide({.rows = rows,
                                  .row_count = row - rows,
                                  .width = w.kernel,
                                  .stride = w.stride,
                                  .spacing = w.spacing,
                                  .first = w.input_at(at.x, 0),
                                  .inputs = w.input,
                                  .step = w.src_stride,
                                  .tap_stride = channels_,
                                  .pixels = pixels,
                                  .channels = channels.size(),
                                  .out = from(out, pixel, channels.begin),
                                  .prefetches = prefetches_});
      pixel += pixels;
      window_.advance(at, pixels);
    }
  }

  const Kernels* kernels_;
  int threads_;
  Window window_;
  int64_t channels_;
  EpiloguePlan epilogue_;
  int64_t tiles_across_, tiles_, slices_;
  bool prefetches_;
  PerThread<Tap> rows_;
};

}  // namespace

Runner plan_depthwise_convolution(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto epilogue = resolve_activations(request);
  const Convolution conv(op);
  if (!epilogue || !conv.is_depthwise() || !all_f32({&op.src_desc, &op.weights_desc}) ||
      !resolve_algorithm(op, ps_convolution_direct) || !resolve_depthwise(op.weights_desc)) {
    return {};
  }
  if (conv.transposed) return plan_depthwise_deconvolution(request, kernels, conv, *epilogue);
  return SlidingDepthwise(request, kernels, conv, *epilogue);
}

}  // namespace primserve
