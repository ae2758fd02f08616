#include "drivers/channel_windows.h"

#include "drivers/gemm.h"

namespace primserve {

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
