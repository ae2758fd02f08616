// Deconvolution with strides. Each pixel of src is multiplied by every tap, and each pixel of dst
// then sums the products that land on it. The zeros between strides are never multiplied.
#include "kernels/gemm.h"
#include "kernels/window.h"
#include "platform/scratch.h"
#include "primitives/convolution/convolution.h"

namespace primserve {
namespace {

// The products of one block, 4 MB, wait for their sums in L3.
constexpr int64_t kBlockFloats = 1024 * 1024;

// Two blocks both multiply the pixels that they share. This keeps those to an eighth.
constexpr int64_t kBlockPerOverlap = 8;

// What each tap of each pixel of src adds to dst, before any weights.
struct Terms {
  const float* data;
  int64_t first_pixel;
  int64_t pixel_stride;
  int64_t tap_stride;
  const float* weights = nullptr;  // [taps][channels]
};

// Runs a window kernel over dst. Pixels a stride apart have the same taps, and so form its runs.
class Phases {
 public:
  Phases(Request& request, const Convolution& conv, const EpiloguePlan& epilogue)
      : window_(conv.window),
        channels_(conv.groups * conv.outputs),
        threads_(request.threads),
        epilogue_(epilogue),
        taps_(request, window_.volume()) {}

  void run(const Args& args, Range pixels, const Terms& terms,
           void (*kernel)(const WindowRun&)) const {
    const WindowAxis& w = window_.axes[2];
    const Epilogue epilogue = epilogue_.bind(args);
    float* dst = args.get(PS_ARG_DST);
    const int64_t dst_stride = epilogue_.dst_stride();
    // An epilogue finds its operands only for neighbouring pixels.
    const bool has_runs = w.stride == 1 || !epilogue_.has_row_operands();
    parallel_ranges(threads_, pixels.size(), channels_ * 2, [&](Range part, int thread) {
      Tap* taps = taps_.of(args, thread);
      const int64_t begin = pixels.begin + part.begin, end = pixels.begin + part.end;
      for (int64_t row = begin / w.input; row * w.input < end; ++row) {
        const int64_t origin = row * w.input, left = std::max<int64_t>(begin - origin, 0);
        const int64_t right = std::min(end - origin, w.input);
        for (int64_t phase = left; phase < std::min(right, left + w.stride); ++phase) {
          for (int64_t x = phase, count; x < right; x += count * w.stride) {
            const int64_t unclipped =
                x + w.pad < (w.kernel - 1) * w.spacing ? 0 : w.output - (x + w.pad) / w.stride;
            count = std::clamp<int64_t>(has_runs * unclipped, 1, ceil_div(right - x, w.stride));
            kernel({taps,
                    list_taps(origin + x, terms, taps),
                    terms.pixel_stride,
                    count,
                    channels_,
                    {dst + (origin + x) * dst_stride, w.stride * dst_stride, &epilogue, origin + x,
                     0}});
          }
        }
      }
    });
  }

 private:
  int64_t list_taps(int64_t dst_pixel, const Terms& terms, Tap* taps) const {
    const WindowAxis &d = window_.axes[0], &h = window_.axes[1], &w = window_.axes[2];
    const auto [image, z, y, x] = window_.input_pixel(dst_pixel);
    int64_t count = 0;
    for (int64_t kz = 0; kz < d.kernel; ++kz) {
      const int64_t oz = d.output_at(z, kz);
      for (int64_t ky = 0; ky < h.kernel && oz >= 0; ++ky) {
        const int64_t oy = h.output_at(y, ky);
        for (int64_t kx = 0; kx < w.kernel && oy >= 0; ++kx) {
          const int64_t ox = w.output_at(x, kx), tap = (kz * h.kernel + ky) * w.kernel + kx;
          if (ox < 0) continue;
          const int64_t pixel = ((image * d.output + oz) * h.output + oy) * w.output + ox;
          taps[count++] = {terms.data + (pixel - terms.first_pixel) * terms.pixel_stride +
                               tap * terms.tap_stride,
                           terms.weights ? terms.weights + tap * channels_ : nullptr};
        }
      }
    }
    return count;
  }

  Window window_;
  int64_t channels_;
  int threads_;
  EpiloguePlan epilogue_;
  PerThread<Tap> taps_;
};

// Pixels of dst, and those of src that reach them.
struct PixelBlock {
  Range dst, src;
};

// A block is some whole images, or some slices of one, across its first spatial axis.
class RowBlocks {
 public:
  RowBlocks(const Window& window, int64_t floats_per_pixel)
      : axis_(window.axes[3 - window.rank]),
        batch_(window.batch),
        reach_((axis_.kernel - 1) * axis_.spacing),
        src_slice_(window.output_pixels() / axis_.output) {
    for (int inner = 4 - window.rank; inner < 3; ++inner) dst_slice_ *= window.axes[inner].input;
    const int64_t fitting = kBlockFloats / src_slice_ / floats_per_pixel;
    const int64_t least =
        std::max<int64_t>(1, kBlockPerOverlap * std::min(reach_ / axis_.stride, axis_.output));
    images_ = std::clamp<int64_t>(fitting / axis_.output, 1, std::max<int64_t>(batch_, 1));
    parts_ = std::max<int64_t>(
        1, std::min(axis_.input, ceil_div(axis_.output, std::max(fitting, least))));
  }

  int64_t count() const { return ceil_div(batch_, images_) * parts_; }

  int64_t most_src_pixels() const {
    const int64_t slices = (ceil_div(axis_.input, parts_) + reach_) / axis_.stride + 1;
    return ((images_ - 1) * axis_.output + std::min(slices, axis_.output)) * src_slice_;
  }

  PixelBlock operator[](int64_t index) const {
    const Range images = piece(batch_, images_, index / parts_);
    const Range slices = split(axis_.input, parts_, index % parts_);
    const auto dst = [&](int64_t image, int64_t at) {
      return (image * axis_.input + at) * dst_slice_;
    };
    // The first slice whose window begins at `at` or later.
    const auto src = [&](int64_t image, int64_t at) {
      const int64_t slice = ceil_div(std::max<int64_t>(at + axis_.pad, 0), axis_.stride);
      return (image * axis_.output + std::min(slice, axis_.output)) * src_slice_;
    };
    return {{dst(images.begin, slices.begin), dst(images.end - 1, slices.end)},
            {src(images.begin, slices.begin - reach_), src(images.end - 1, slices.end)}};
  }

 private:
  WindowAxis axis_;
  int64_t batch_, reach_, src_slice_, dst_slice_ = 1;
  int64_t images_, parts_;  // in a block, and of an image: one of them is 1
};

}  // namespace

Runner plan_gemm_deconvolution(Request& request, const Kernels& kernels, const Convolution& conv,
                               const EpiloguePlan& epilogue) {
  const auto& op = request.op<ps_convolution_desc_t>();
  const auto src_stride = row_stride(op.src_desc, op.src_desc, 1);
  if (!src_stride) return {};
  const int64_t channels = conv.groups * conv.outputs, taps = conv.window.volume();
  const RowBlocks blocks(conv.window, taps * channels);
  const int64_t most = blocks.most_src_pixels();
  if (double(most) * double(taps * channels) > 0x1p52) return {};
  const int64_t tap_stride = spaced(most * channels),
                scratch = request.reserve_scratch(taps * tap_stride);
  const int64_t tap_floats = conv.inputs * kernels.gemm->f32.nr,
                group_stride = stride(op.weights_desc, 0);
  return [=, &kernels, phases = Phases(request, conv, epilogue),
          threads = request.threads](const Args& args) {
    float* const terms = args.scratch(scratch);
    for (int64_t index = 0; index < blocks.count(); ++index) {
      const PixelBlock block = blocks[index];
      // A GEMM for each group and tap. Together they fill [taps][pixels][channels].
      const GemmShape shape{conv.groups * taps,
                            block.src.size(),
                            conv.outputs,
                            1,
                            conv.inputs,
                            false,
                            taps * tap_floats * kFloatBytes};
      gemm(kernels.gemm->f32, threads, shape, [&](int64_t batch) {
        const int64_t group = batch / taps, tap = batch % taps;
        return GemmOperands{
            args.get(PS_ARG_SRC) + block.src.begin * *src_stride + group * conv.inputs,
            *src_stride * kFloatBytes,
            args.get(PS_ARG_WEIGHTS) + group * group_stride + tap * tap_floats,
            {terms + tap * tap_stride + group * conv.outputs, channels, nullptr, 0, 0}};
      });
      phases.run(args, block.dst, {terms, block.src.begin, channels, tap_stride},
                 kernels.window->pool_sum);
    }
  };
}

Runner plan_depthwise_deconvolution(Request& request, const Kernels& kernels,
                                    const Convolution& conv, const EpiloguePlan& epilogue) {
  const auto& op = request.op<ps_convolution_desc_t>();
  const auto src_stride = row_stride(op.src_desc, op.src_desc, 1);
  if (!src_stride) return {};
  const int64_t pixels = element_count(op.dst_desc) / conv.groups;
  return [=, &kernels, phases = Phases(request, conv, epilogue)](const Args& args) {
    phases.run(args, {0, pixels},
               {args.get(PS_ARG_SRC), 0, *src_stride, 0, args.get(PS_ARG_WEIGHTS)},
               kernels.window->depthwise);
  };
}

}  // namespace primserve
