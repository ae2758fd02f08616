// The gradient of a convolution's weights, which is a sum over pixels.
#include "gemm/sgemm.h"
#include "kernels/reduce.h"
#include "kernels/window.h"
#include "primitives/convolution/convolution.h"

namespace primserve {
namespace {

// Finds what each tap reads, for a range of output pixels.
class Corners {
 public:
  Corners(const Window& window, Range pixels) : window_(window) {
    Pixel at = window.output_pixel(pixels.begin);
    for (int64_t i = 0; i < pixels.size(); ++i, window.advance(at)) corners_[i] = window.corner(at);
  }

  // NULL if the tap, or one of the `more` to its right, is in the padding.
  const float* find(const float* src, int64_t pixel, const Place& tap, int64_t more = 0) const {
    const Place& at = corners_[pixel];
    const bool inside = window_.contains(at, tap) && window_.axes[2].contains(at.x + tap.x + more);
    return inside ? src + (at.offset + tap.offset) : nullptr;
  }

 private:
  const Window& window_;
  Place corners_[kSgemmKc];
};

// Packs a block of im2col: for each pixel, a row of [taps][inputs].
void pack_patches(const Convolution& conv, const float* src, const float* zeros, Range pixels,
                  Range cols, const Panels& panels) {
  const Corners corners(conv.window, pixels);
  const WindowAxis& w = conv.window.axes[2];
  const int64_t inputs = conv.inputs;

  // Where a row of the window is one stretch of memory, it is copied as one.
  const int64_t joined = w.spacing == 1 && w.src_stride == inputs ? w.kernel : 1;
  for (int64_t col = cols.begin, end; col < cols.end; col = end) {
    end = std::min(cols.end, round_up(col + 1, joined * inputs));
    const Place first = conv.window.tap(col / inputs);
    const int64_t skipped = col % inputs, more = (end - 1) / inputs - col / inputs;
    for (int64_t pixel = 0; pixel < pixels.size(); ++pixel) {
      if (const int64_t next = pixel + kRowsAhead; next < pixels.size()) {
        if (const float* row = corners.find(src, next, first, more))
          prefetch_row(row + skipped, end - col);
      }
      if (const float* whole = corners.find(src, pixel, first, more)) {
        panels.put(pixel, col - cols.begin, whole + skipped, end - col);
        continue;
      }
      Place tap = first;
      for (int64_t at = col, from = skipped; at < end; ++tap.x, tap.offset += inputs, from = 0) {
        const float* values = corners.find(src, pixel, tap);
        const int64_t count = std::min(inputs - from, end - at);
        panels.put(pixel, at - cols.begin, values ? values + from : zeros, count);
        at += count;
      }
    }
  }
}

// The distance between the pixels of diff_dst, if the layouts and types suit.
std::optional<int64_t> resolve_gradient(Request& request) {
  auto& op = request.op<ps_convolution_desc_t>();
  // with_bias_gradient sees to the bias, and a deconvolution's would not match dst here.
  op.bias_desc = {};
  const auto plan = resolve_activations(request);
  if (op.alg_kind == ps_convolution_auto) op.alg_kind = ps_convolution_direct;
  return plan && all_f32({&op.src_desc, &op.weights_desc}) ? std::optional(plan->dst_stride())
                                                           : std::nullopt;
}

}  // namespace

Runner plan_gemm_weights(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto pixel_stride = resolve_gradient(request);
  const Convolution conv(op);
  if (!pixel_stride || !resolve_layout(op.weights_desc, inputs_last(op.weights_desc, conv.grouped)))
    return {};
  const int64_t cols = conv.window.volume() * conv.inputs;
  const Sgemm sgemm(request, kernels, request.threads, conv.outputs, cols,
                    conv.window.batch * conv.window.output_pixels(), conv.groups);
  return [=, zeros = std::vector<float>(conv.inputs)](const Args& args) {
    float* diff_weights = args.get(PS_ARG_WEIGHTS);
    // Tensors without elements may have no data either.
    if (element_count(op.src_desc) == 0)
      return void(std::fill_n(diff_weights, element_count(op.weights_desc), 0.f));
    const auto pack = [&](int64_t group, Range pixels, Range part, const Panels& panels) {
      pack_patches(conv, args.get(PS_ARG_SRC) + group * conv.inputs, zeros.data(), pixels, part,
                   panels);
    };
    sgemm.run(args, {args.get(PS_ARG_DST), 1, *pixel_stride}, Sgemm::PackB(pack),
              {diff_weights, cols});
  };
}

// The depthwise kernel with pixels for its taps, and diff_dst for its weights.
Runner plan_depthwise_weights(Request& request, const Kernels& kernels) {
  // A chunk of both tensors stays in the cache while each tap goes over it, and threads share the
  // splits. Both decide the order of the sum, and so are the same on every CPU.
  constexpr int64_t kChunkFloats = 16 * 1024, kMaxSplits = 32;
  auto& op = request.op<ps_convolution_desc_t>();
  const auto pixel_stride = resolve_gradient(request);
  const Convolution conv(op);
  if (!pixel_stride || !conv.is_depthwise() || !resolve_depthwise(op.weights_desc)) return {};
  const int64_t channels = conv.groups, floats = conv.window.volume() * channels;
  const int64_t pixels = conv.window.batch * conv.window.output_pixels();
  const int64_t longest = std::clamp<int64_t>(kChunkFloats / channels, 16, kSgemmKc);
  const int64_t chunks = ceil_div(pixels, longest), splits = std::min(chunks, kMaxSplits);
  const int64_t scratch = request.reserve_scratch(splits * floats);
  const int threads = threads_for(request.threads, pixels * channels);
  return [=, &kernels](const Args& args) {
    const float *src = args.get(PS_ARG_SRC), *diff_dst = args.get(PS_ARG_DST);
    float* partial = args.scratch(scratch);
    parallel_for(threads, splits, [&](int64_t index, int) {
      const ScaledOutput sums{partial + index * floats, channels};
      const Range own = split(chunks, splits, index);
      for (int64_t chunk = own.begin; chunk < own.end; ++chunk) {
        const Range part = split(pixels, chunks, chunk);
        const Corners corners(conv.window, part);
        const Epilogue epilogue = sums.epilogue(chunk == own.begin);
        for (int64_t t = 0; t < conv.window.volume(); ++t) {
          const Place tap = conv.window.tap(t);
          Tap pairs[kSgemmKc];
          int64_t count = 0;
          for (int64_t pixel = 0; pixel < part.size(); ++pixel) {
            if (const float* x = corners.find(src, pixel, tap))
              pairs[count++] = {x, diff_dst + (part.begin + pixel) * *pixel_stride};
          }
          kernels.window->depthwise({pairs,
                                     count,
                                     0,
                                     1,
                                     channels,
                                     {sums.data + t * channels, channels, &epilogue, t, 0}});
        }
      }
    });
    kernels.reduce->reduce(Fold::kSum, partial, args.get(PS_ARG_WEIGHTS), {splits, floats, floats});
  };
}

}  // namespace primserve
