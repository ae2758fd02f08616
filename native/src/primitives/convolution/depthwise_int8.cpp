// int8 depthwise convolution: cuts the output into blocks, and finds the rows that each one reads.
#include "kernels/depthwise_int8.h"

#include "platform/scratch.h"
#include "primitives/convolution/convolution.h"
#include "tensor/quantization.h"

namespace primserve {
namespace {

// The kernel reads every pixel under a row of windows. With this many for each tap that it needs,
// most of its work would be wasted.
constexpr int64_t kMostWaste = 64;

// A block of fewer pixels spends too much of its time on preparing the weights.
constexpr int64_t kLeastPixels = 48;

class Int8Depthwise {
 public:
  Int8Depthwise(Request& request, const Kernels& kernels, const Convolution& conv,
                const EpiloguePlan& epilogue)
      : kernel_(kernels.int8_depthwise),
        window_(conv.window),
        epilogue_(epilogue),
        channels_(conv.groups),
        nr_(kernels.int8->gemm.nr) {
    const auto& [d, h, w] = window_.axes;
    rows_ = window_.batch * d.output * h.output;
    threads_ = threads_for(request.threads, rows_ * w.output * channels_);
    col_blocks_ = ceil_div(w.output, kMaxInt8Rows);
    cols_ = ceil_div(w.output, col_blocks_);
    const int64_t most_rows = col_blocks_ > 1 ? 1 : kMaxInt8Rows / cols_;
    // Rows come first, so that a thread reads what it wrote in the layer before.
    row_blocks_ = few_parts(threads_, col_blocks_, ceil_div(rows_, most_rows),
                            std::min(rows_, rows_ * cols_ / kLeastPixels));
    channel_blocks_ = few_parts(threads_, row_blocks_ * col_blocks_, 1, ceil_div(channels_, nr_));
    if (!suits()) return;
    const int64_t height = d.kernel * h.kernel;
    scratch_ = {request, threads_, kernel_->scratch_size(height, w.kernel, span(cols_))};
    sources_ = {request, threads_, most_rows * height};
    const auto is_padded = [](const WindowAxis& axis) {
      return axis.interior().size() < axis.output;
    };
    if (is_padded(d) || is_padded(h))
      padding_size_ =
          std::max<int64_t>(std::min(span(cols_), w.input) - 1, 0) * w.src_stride + channels_;
    padding_ = request.reserve_scratch<uint8_t>(padding_size_);
  }

  bool suits() const { return span(cols_) <= kMostWaste * cols_ * window_.axes[2].kernel; }

  void operator()(const Args& args) const {
    const Epilogue bound = epilogue_.bind(args);
    const uint8_t* zero_point = bound.quant.zero_points;
    std::fill_n(args.scratch<uint8_t>(padding_), padding_size_, zero_point ? *zero_point : 0);
    const int64_t width = window_.axes[2].output, panels = ceil_div(channels_, nr_);
    parallel_for(threads_, row_blocks_ * col_blocks_ * channel_blocks_,
                 [&](int64_t task, int thread) {
                   const int64_t block = task / channel_blocks_;
                   const Range own = split(panels, channel_blocks_, task % channel_blocks_);
                   run(args, bound, split(rows_, row_blocks_, block / col_blocks_),
                       split(width, col_blocks_, block % col_blocks_),
                       {own.begin * nr_, std::min(channels_, own.end * nr_)}, thread);
                 });
  }

 private:
  int64_t span(int64_t cols) const {
    const WindowAxis& w = window_.axes[2];
    return (cols - 1) * w.stride + (w.kernel - 1) * w.spacing + 1;
  }

  void run(const Args& args, const Epilogue& bound, Range rows, Range cols, Range channels,
           int thread) const {
    const auto& [d, h, w] = window_.axes;
    const int64_t first = w.input_at(cols.begin, 0), pixels = span(cols.size());
    const int64_t before = std::clamp<int64_t>(-first, 0, pixels),
                  inside = std::clamp<int64_t>(w.input - (first + before), 0, pixels - before);
    const uint8_t *src = args.get<uint8_t>(PS_ARG_SRC), *padding = args.scratch<uint8_t>(padding_);
    const uint8_t **const sources = sources_.of(args, thread), **source = sources;
    Pixel at = window_.output_pixel(rows.begin * w.output);
    for (int64_t row = 0; row < rows.size(); ++row, window_.advance(at, w.output)) {
      const int64_t left = at.n * window_.batch_stride + (first + before) * w.src_stride;
      for (int64_t kz = 0; kz < d.kernel; ++kz) {
        for (int64_t ky = 0; ky < h.kernel; ++ky) {
          const int64_t z = d.input_at(at.z, kz), y = h.input_at(at.y, ky);
          *source++ = inside && d.contains(z) && h.contains(y)
                          ? src + (left + z * d.src_stride + y * h.src_stride + channels.begin)
                          : padding;
        }
      }
    }
    kernel_->run({.rows = int(rows.size()),
                  .cols = int(cols.size()),
                  .channels = channels.size(),
                  .height = d.kernel * h.kernel,
                  .width = w.kernel,
                  .stride = w.stride,
                  .spacing = w.spacing,
                  .before = before,
                  .inside = inside,
                  .after = pixels - before - inside,
                  .pixel_stride = w.src_stride,
                  .sources = sources,
                  .weights = args.get<int8_t>(PS_ARG_WEIGHTS) + channels.begin,
                  .tap_stride = channels_,
                  .scratch = scratch_.of(args, thread),
                  .out = from(epilogue_.output(args, bound), rows.begin * w.output + cols.begin,
                              channels.begin)});
  }

  const Int8DepthwiseKernels* kernel_;
  Window window_;
  EpiloguePlan epilogue_;
  int64_t channels_, nr_;
  int threads_;
  int64_t rows_;  // of all the images
  int64_t cols_;  // the most in a block
  int64_t row_blocks_, col_blocks_, channel_blocks_;
  PerThread<std::byte> scratch_;
  PerThread<const uint8_t*> sources_;
  int64_t padding_ = 0, padding_size_ = 0;  // a row of the zero point
};

}  // namespace

Runner plan_int8_depthwise(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto epilogue = resolve_activations(request);
  const Convolution conv(op);
  if (!epilogue || !conv.is_depthwise() || conv.transposed || !is_8_bit(op.src_desc) ||
      op.weights_desc.data_type != ps_s8 || conv.window.volume() > kMaxInt8Depth ||
      !resolve_algorithm(op, ps_convolution_direct) || !resolve_depthwise(op.weights_desc)) {
    return {};
  }
  if (!element_count(op.dst_desc)) return [](const Args&) {};
  const Int8Depthwise depthwise(request, kernels, conv, *epilogue);
  return depthwise.suits() ? depthwise : Runner{};
}

}  // namespace primserve
