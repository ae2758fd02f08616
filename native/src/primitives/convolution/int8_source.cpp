#include "primitives/convolution/int8_source.h"

namespace primserve {
namespace {

// A copy this many times as large as the source and all its windows is nearly all padding.
constexpr double kMostWaste = 64;

// How far the windows reach along an axis, counted from the start of the padding.
int64_t padded_size(const WindowAxis& axis) {
  return axis.pad + axis.input_at(axis.output - 1, axis.kernel - 1) + 1;
}

// The same windows over a dense copy that includes the padding.
Window over_padded_copy(Window window, int64_t channels) {
  window.batch_stride = channels;
  for (int i = 2; i >= 0; --i) {
    WindowAxis& axis = window.axes[i];
    axis.input = padded_size(axis);
    axis.pad = 0;
    axis.src_stride = std::exchange(window.batch_stride, window.batch_stride * axis.input);
  }
  return window;
}

// An image of the source is `planes` images of the copy.
StagedOperand stage_padded(Request& request, const Desc& src, const Window& window,
                           const Window& padded, int64_t planes) {
  const int64_t channels = src.dims[1] / planes, width = padded.axes[2].input,
                size = padded.batch * planes * padded.batch_stride;
  const int64_t scratch = request.reserve_scratch<uint8_t>(size + kInt8Overread);
  const auto copy = [=, type = src.data_type, plane_stride = stride(src, 1)](const Args& args,
                                                                             Range rows) {
    const auto& [d, h, w] = window.axes;
    const uint8_t *from = args.get<uint8_t>(PS_ARG_SRC),
                  *zero_point = args.get<uint8_t>(PS_ARG_ZERO_POINTS + PS_ARG_SRC);
    const int zero = (zero_point ? *zero_point : 0) ^ (type == ps_s8 ? 128 : 0);
    const int64_t before = std::min(w.pad, width);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Pixel at = padded.input_pixel(row * width);
      const int64_t z = at.z - d.pad, y = at.y - h.pad;
      const int64_t inside = d.contains(z) && h.contains(y) ? std::min(w.input, width - before) : 0;
      const int64_t first = at.n / planes * window.batch_stride + at.n % planes * plane_stride +
                            z * d.src_stride + y * h.src_stride;
      uint8_t* const to = args.scratch<uint8_t>(scratch) + (row * width + before) * channels;
      std::memset(to - before * channels, zero, before * channels);
      for (int64_t x = 0, adjacent = w.src_stride == channels ? inside : 1; x < inside;
           x += adjacent) {
        copy_as_u8(type, from + first + x * w.src_stride, adjacent * channels, to + x * channels);
      }
      std::memset(to + inside * channels, zero, (width - before - inside) * channels);
    }
  };
  return {src, [=, threads = request.threads](const Args& args) {
            parallel_ranges(threads, size / (width * channels), width * channels,
                            [&](Range rows, int) { copy(args, rows); });
            return args.scratch<void>(scratch);
          }};
}

}  // namespace

std::optional<Int8Source> stage_int8_source(Request& request, const Desc& src, const Window& window,
                                            bool is_planar, int64_t run) {
  bool is_padded = false;
  double pixels = 1;
  for (const WindowAxis& axis : window.axes) {
    is_padded |= axis.pad || padded_size(axis) > axis.input;
    pixels *= double(padded_size(axis));
  }
  const double taps = double(window.output_pixels()) * double(window.volume());
  if (pixels > kMostWaste * (double(element_count(src, 2)) + taps)) return {};
  if (!is_padded) return Int8Source{stage_as_u8(request, src, run), window, stride(src, 1)};
  const int64_t planes = is_planar ? src.dims[1] : 1;
  Window padded = over_padded_copy(window, src.dims[1] / planes);
  const StagedOperand copy = stage_padded(request, src, window, padded, planes);
  const int64_t plane = std::exchange(padded.batch_stride, padded.batch_stride * planes);
  return Int8Source{copy, padded, is_planar ? plane : 1};
}

}  // namespace primserve
