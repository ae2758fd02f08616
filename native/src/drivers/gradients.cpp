#include "drivers/gradients.h"

#include "drivers/convolution.h"
#include "drivers/streamed.h"

namespace primserve {
namespace {

// Finds what each tap reads, for a range of output pixels.
class Corners {
 public:
  Corners(const Window& window, Range pixels) : window_(window) {
    const WindowAxis &d = window.axes[0], &h = window.axes[1], &w = window.axes[2];
    for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
      const int64_t line = pixel / w.output, plane = line / h.output;
      const int64_t z = d.input_at(plane % d.output, 0), y = h.input_at(line % h.output, 0);
      const int64_t offset =
          plane / d.output * window.batch_stride + z * d.src_stride + y * h.src_stride;
      for (int64_t out = pixel % w.output; out < w.output && pixel < pixels.end; ++out, ++pixel) {
        const int64_t x = w.input_at(out, 0);
        corners_[pixel - pixels.begin] = {z, y, x, offset + x * w.src_stride};
      }
    }
  }

  // NULL if the tap, or one of the `more` to its right, is in the padding.
  const float* find(const float* src, int64_t pixel, const Place& tap, int64_t more = 0) const {
    const Place& at = corners_[pixel];
    const WindowAxis* axes = window_.axes;
    const bool inside = axes[0].contains(at.z + tap.z) && axes[1].contains(at.y + tap.y) &&
                        axes[2].contains(at.x + tap.x) && axes[2].contains(at.x + tap.x + more);
    return inside ? src + (at.offset + tap.offset) : nullptr;
  }

 private:
  const Window& window_;
  Place corners_[kStreamedDepth];
};

// For each group, diff_dst transposed, times a row of [taps][inputs] for each pixel.
class Patches final : public StreamedOperands {
 public:
  Patches(const Convolution& conv, const float* src, Matrix diff_dst, const float* zeros)
      : conv_(conv), src_(src), diff_dst_(diff_dst), zeros_(zeros) {}

  Matrix a(int64_t group) const override {
    return {diff_dst_.at(group * conv_.outputs, 0), 1, diff_dst_.col_stride};
  }

  void pack(int64_t group, Range pixels, Range cols, const Panels& panels) const override {
    const Corners corners(conv_.window, pixels);
    const WindowAxis& w = conv_.window.axes[2];
    const int64_t inputs = conv_.inputs;
    const float* src = src_ + group * inputs;
    // Where a row of the window is one stretch of memory, it is copied as one.
    const int64_t joined = w.spacing == 1 && w.src_stride == inputs ? w.kernel : 1;
    for (int64_t col = cols.begin, end; col < cols.end; col = end) {
      end = std::min(cols.end, round_up(col + 1, joined * inputs));
      const Place first = conv_.window.tap(col / inputs);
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
          panels.put(pixel, at - cols.begin, values ? values + from : zeros_, count);
          at += count;
        }
      }
    }
  }

 private:
  const Convolution& conv_;
  const float* src_;
  Matrix diff_dst_;
  const float* zeros_;
};

// The distance between the pixels of diff_dst, if the layouts and types suit.
std::optional<int64_t> settle_gradient(Request& request) {
  auto& op = request.op<ps_convolution_desc_t>();
  // The bias is not this planner's, and a deconvolution's does not even match dst.
  op.bias_desc = {};
  const auto plan = settle_activations(request);
  if (op.alg_kind == ps_convolution_auto) op.alg_kind = ps_convolution_direct;
  return plan ? std::optional(plan->dst_stride()) : std::nullopt;
}

}  // namespace

Runner plan_gemm_weights(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto pixel_stride = settle_gradient(request);
  const Convolution conv(op);
  if (!pixel_stride || !settle(op.weights_desc, inputs_last(op.weights_desc, conv.grouped)))
    return {};
  const int64_t cols = conv.window.volume() * conv.inputs;
  const StreamedProduct product(
      kernels, request.threads,
      {conv.outputs, cols, conv.window.batch * conv.window.output_pixels(), conv.groups});
  const int64_t scratch = request.reserve_scratch(product.scratch_floats());
  return [=, zeros = std::vector<float>(conv.inputs)](const Args& args) {
    float* diff_weights = args.get(PS_ARG_WEIGHTS);
    // Tensors without elements may have no data either.
    if (element_count(op.src_desc) == 0)
      return void(std::fill_n(diff_weights, element_count(op.weights_desc), 0.f));
    const Matrix diff_dst{args.get(PS_ARG_DST), 1, *pixel_stride};
    product.run(Patches(conv, args.get(PS_ARG_SRC), diff_dst, zeros.data()), {diff_weights, cols},
                args.scratch(scratch));
  };
}

// The depthwise kernel with pixels for its taps, and diff_dst for its weights.
Runner plan_depthwise_weights(Request& request, const Kernels& kernels) {
  // A chunk of both tensors stays in L2 while each tap goes over it. Slabs are for the threads.
  constexpr int64_t kChunkFloats = 16 * 1024, kMaxSlabs = 32;
  auto& op = request.op<ps_convolution_desc_t>();
  const auto pixel_stride = settle_gradient(request);
  const Convolution conv(op);
  if (!pixel_stride || !conv.is_depthwise() || !settle_depthwise(op.weights_desc)) return {};
  const int64_t channels = conv.groups, floats = conv.window.volume() * channels;
  const int64_t pixels = conv.window.batch * conv.window.output_pixels();
  const int64_t longest = std::clamp<int64_t>(kChunkFloats / channels, 16, kStreamedDepth);
  const int64_t chunks = ceil_div(pixels, longest), slabs = std::min(chunks, kMaxSlabs);
  const int64_t scratch = request.reserve_scratch(slabs * floats);
  const int threads = threads_for(request.threads, pixels * channels);
  return [=, &kernels](const Args& args) {
    const float *src = args.get(PS_ARG_SRC), *diff_dst = args.get(PS_ARG_DST);
    float* partial = args.scratch(scratch);
    parallel_for(threads, slabs, [&](int64_t slab, int) {
      const Result sums{partial + slab * floats, channels};
      const Range own = split(chunks, slabs, slab);
      for (int64_t chunk = own.begin; chunk < own.end; ++chunk) {
        const Range part = split(pixels, chunks, chunk);
        const Corners corners(conv.window, part);
        const Epilogue epilogue = sums.epilogue(chunk == own.begin);
        for (int64_t t = 0; t < conv.window.volume(); ++t) {
          const Place tap = conv.window.tap(t);
          Tap pairs[kStreamedDepth];
          int64_t count = 0;
          for (int64_t pixel = 0; pixel < part.size(); ++pixel) {
            if (const float* x = corners.find(src, pixel, tap))
              pairs[count++] = {x, diff_dst + (part.begin + pixel) * *pixel_stride};
          }
          kernels.depthwise({pairs,
                             count,
                             0,
                             1,
                             channels,
                             {sums.data + t * channels, channels, &epilogue, t, 0}});
        }
      }
    });
    kernels.reduce(Fold::kSum, partial, args.get(PS_ARG_WEIGHTS), {slabs, floats, floats});
  };
}

Runner with_bias_gradient(Runner run, Request& request, const Kernels& kernels,
                          const Desc& diff_bias, const Desc& diff_dst) {
  // Summed a vector at a time, the cache lines of this many pixels are still there for the next.
  constexpr int64_t kPixels = 64;
  if (!run || !present(diff_bias)) return run;
  const auto step = row_stride(diff_dst, diff_dst, 1);
  const int64_t channels = diff_bias.dims[0], pixels = element_count(diff_dst) / channels;
  if (!step || (*step == 1 && channels > 1) || !is_contiguous(diff_dst, 1) ||
      !is_contiguous(diff_bias, 0) || !all_f32({&diff_bias, &diff_dst})) {
    return {};
  }
  const int64_t blocks = ceil_div(pixels, kPixels);
  const int64_t scratch = request.reserve_scratch(blocks * channels);
  return [=, &kernels, threads = request.threads](const Args& args) {
    run(args);
    float* partial = args.scratch(scratch);
    parallel_ranges(threads, blocks, kPixels * channels, [&](Range part, int) {
      for (int64_t block = part.begin; block < part.end; ++block) {
        const Range rows = piece(pixels, kPixels, block);
        kernels.reduce(Fold::kSum, args.get(PS_ARG_DIFF_DST) + rows.begin * *step,
                       partial + block * channels, {rows.size(), *step, channels});
      }
    });
    kernels.reduce(Fold::kSum, partial, args.get(PS_ARG_DIFF_BIAS), {blocks, channels, channels});
  };
}

}  // namespace primserve
