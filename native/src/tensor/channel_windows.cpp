#include "tensor/channel_windows.h"

#include "kernels/window.h"

namespace primserve {

ChannelWindows::ChannelWindows(Request& request, const Window& window, int64_t channels)
    : window_(window), channels_(channels), threads_(request.threads) {
  int64_t most_inside = 1;
  for (const WindowAxis& axis : window.axes) most_inside *= std::min(axis.kernel, axis.input);
  taps_ = {request, most_inside};
}

void ChannelWindows::run(const Args& args, const float* weights, const Output& out,
                         FunctionRef<void(WindowRun&)> body) const {
  const WindowAxis &d = window_.axes[0], &h = window_.axes[1], &w = window_.axes[2];
  const std::byte* src = args.get<std::byte>(PS_ARG_SRC);
  const int64_t size = out.data ? sizeof(float) : 1;
  const Range interior = w.interior();
  const int64_t pixels = window_.batch * window_.output_pixels();
  parallel_ranges(threads_, pixels, channels_ * 2, [&](Range part, int thread) {
    Tap* const taps = taps_.of(args, thread);
    Pixel at = window_.output_pixel(part.begin);
    for (int64_t pixel = part.begin; pixel < part.end;) {
      const Range zs = d.taps_inside(at.z), ys = h.taps_inside(at.y), xs = w.taps_inside(at.x);
      const int64_t corner = window_.corner(at).offset;
      Tap* tap = taps;
      for (int64_t kz = zs.begin; kz < zs.end; ++kz) {
        for (int64_t ky = ys.begin; ky < ys.end; ++ky) {
          const int64_t row =
              corner + kz * d.spacing * d.src_stride + ky * h.spacing * h.src_stride;
          for (int64_t kx = xs.begin; kx < xs.end; ++kx) {
            const int64_t index = (kz * h.kernel + ky) * w.kernel + kx;
            *tap++ = {src + (row + kx * w.spacing * w.src_stride) * size,
                      weights ? weights + index * channels_ : nullptr};
          }
        }
      }
      const bool inside = at.x >= interior.begin && at.x < interior.end;
      WindowRun run{
          taps,
          tap - taps,
          w.stride * w.src_stride,
          inside ? std::min(interior.end - at.x, part.end - pixel) : 1,
          channels_,
          {out.data ? out.data + pixel * out.stride : nullptr, out.stride, out.epilogue, pixel, 0}};
      body(run);
      pixel += run.pixels;
      window_.advance(at, run.pixels);
    }
  });
}

}  // namespace primserve
