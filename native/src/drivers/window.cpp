#include "drivers/window.h"

#include <climits>

#include "drivers/gemm.h"

namespace primserve {

Range WindowAxis::interior() const {
  const int64_t begin = std::min(output, ceil_div(pad, stride));
  const int64_t room = input + pad - 1 - (kernel - 1) * spacing;
  return {begin, std::clamp(room < 0 ? 0 : room / stride + 1, begin, output)};
}

Window::Window(const Desc& src, const Desc& dst, const int* kernel, const int* strides,
               const int* dilates, const ps_dims_t* padding)
    : rank(src.ndims - 2), batch(src.dims[0]), batch_stride(stride(src, 0)) {
  require(rank >= 1 && rank <= 3 && dst.ndims == src.ndims && dst.dims[0] == batch, "src ", src,
          " and dst ", dst, " need the same batch, and 1 to 3 spatial dimensions");
  double taps = 1;
  for (int i = 0; i < rank; ++i) {
    WindowAxis& axis = axes[3 - rank + i];
    axis = {src.dims[2 + i],         dst.dims[2 + i], kernel[i],         strides[i],
            dilates[i] + int64_t{1}, padding[0][i],   stride(src, 2 + i)};
    require(axis.kernel > 0 && axis.stride > 0 && axis.spacing > 0 && axis.pad >= 0 &&
                padding[1][i] > -axis.stride,
            "a window's kernel, stride, dilation or padding is out of range");
    const int64_t span = (axis.kernel - 1) * axis.spacing + 1;
    const int64_t padded = axis.input + axis.pad + padding[1][i];
    require(padded >= span, "a window of ", span, " does not fit a padded extent of ", padded);
    const int64_t expected = (padded - span) / axis.stride + 1;
    require(axis.output == expected, "expected an output extent of ", expected, ", got ",
            axis.output);
    taps *= double(axis.kernel);
  }
  require(taps <= INT_MAX, "the window is too large");
}

std::string Window::describe(bool with_dilation) const {
  std::string text;
  for (int i = 3 - rank; i < 3; ++i) {
    const WindowAxis& a = axes[i];
    const char x = "dhw"[i];
    text += join("_i", x, a.input, "o", x, a.output, "k", x, a.kernel, "s", x, a.stride,
                 with_dilation ? join("d", x, a.spacing - 1) : "", "p", x, a.pad);
  }
  return text;
}

ChannelWindows::ChannelWindows(Request& request, const Window& window, int64_t channels)
    : window_(window), channels_(channels), threads_(request.threads) {
  int64_t most_inside = 1;
  for (const WindowAxis& axis : window.axes) most_inside *= std::min(axis.kernel, axis.input);
  taps_per_thread_ = round_up(most_inside, kAlignment / sizeof(Tap));
  scratch_ = request.reserve_scratch<Tap>(taps_per_thread_ * threads_);
}

void ChannelWindows::run(const Args& args, const float* weights, const Output& out,
                         const std::function<void(WindowRun&)>& body) const {
  const WindowAxis &d = window_.axes[0], &h = window_.axes[1], &w = window_.axes[2];
  const float* src = args.get(PS_ARG_SRC);
  const int64_t size = out.data ? sizeof(float) : 1;
  const Range interior = w.interior();
  const int64_t pixels = window_.batch * window_.output_pixels();
  parallel_ranges(threads_, pixels, channels_ * 2, [&](Range part, int thread) {
    Tap* taps = args.scratch<Tap>(scratch_) + thread * taps_per_thread_;
    for (int64_t pixel = part.begin; pixel < part.end;) {
      const int64_t line = pixel / w.output, x = pixel % w.output;
      const int64_t y = line % h.output, z = line / h.output % d.output;
      const int64_t image = line / (h.output * d.output) * window_.batch_stride;
      const Range zs = d.taps_inside(z), ys = h.taps_inside(y), xs = w.taps_inside(x);
      Tap* tap = taps;
      for (int64_t kz = zs.begin; kz < zs.end; ++kz) {
        for (int64_t ky = ys.begin; ky < ys.end; ++ky) {
          const int64_t row = d.input_at(z, kz) * d.src_stride + h.input_at(y, ky) * h.src_stride;
          for (int64_t kx = xs.begin; kx < xs.end; ++kx) {
            const int64_t index = (kz * h.kernel + ky) * w.kernel + kx;
            *tap++ = {advanced(src, image + row + w.input_at(x, kx) * w.src_stride, size),
                      weights ? weights + index * channels_ : nullptr};
          }
        }
      }
      const bool inside = x >= interior.begin && x < interior.end;
      WindowRun run{
          taps,
          tap - taps,
          w.stride * w.src_stride,
          inside ? std::min(interior.end - x, part.end - pixel) : 1,
          channels_,
          {out.data ? out.data + pixel * out.stride : nullptr, out.stride, out.epilogue, pixel, 0}};
      body(run);
      pixel += run.pixels;
    }
  });
}

}  // namespace primserve
