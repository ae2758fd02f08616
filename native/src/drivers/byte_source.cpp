#include "drivers/byte_source.h"

namespace primserve {
namespace {

// The last four bytes of a sum may reach this far beyond its end, where the weights are 0.
constexpr int64_t kOverread = 3;

// A copy this many times as large as the source and all its windows is nearly all padding.
constexpr double kMostWaste = 64;

void copy_unsigned(const uint8_t* from, int64_t count, int flip, uint8_t* to) {
  if (!flip) return void(std::memcpy(to, from, count));
  std::transform(from, from + count, to, [](uint8_t x) { return x ^ 128; });
}

int64_t reach_of(const WindowAxis& axis) {
  return axis.input_at(axis.output - 1, axis.kernel - 1) + 1;
}

}  // namespace

ByteSource::ByteSource(Request& request, const Desc& src, int64_t channels) {
  if ((src.data_type == ps_u8 && channels % 4 == 0) || !element_count(src)) return;
  Index last = {};
  for (int axis = 0; axis < src.ndims; ++axis) last[axis] = src.dims[axis] - 1;
  reserve(request, offset_of(src, last) + 1);
}

std::optional<ByteSource> ByteSource::under(Window& window, Request& request, const Desc& src,
                                            int64_t channels) {
  const auto is_padded = [](const WindowAxis& axis) {
    return axis.pad || reach_of(axis) > axis.input;
  };
  if (std::ranges::none_of(window.axes, is_padded)) return ByteSource(request, src, channels);
  double pixels = 1;
  for (const WindowAxis& axis : window.axes) pixels *= double(axis.pad + reach_of(axis));
  const double useful =
      double(element_count(src, 2)) + double(window.output_pixels()) * double(window.volume());
  if (pixels > kMostWaste * useful) return {};
  ByteSource source;
  source.padded_ = window;
  int64_t step = source.pixel_size_ = src.dims[1];
  for (int i = 2; i >= 0; --i) {
    WindowAxis& axis = window.axes[i];
    axis.input = source.extents_[i] = axis.pad + reach_of(axis);
    axis.pad = 0;
    axis.src_stride = step;
    step *= axis.input;
  }
  window.batch_stride = step;
  source.reserve(request, step * window.batch);
  return source;
}

void ByteSource::reserve(Request& request, int64_t size) {
  threads_ = request.threads;
  size_ = size;
  scratch_ = request.reserve_scratch<uint8_t>(size + kOverread);
}

const uint8_t* ByteSource::read(const Args& args, const Integers& integers) const {
  const uint8_t* src = args.get<uint8_t>(PS_ARG_SRC);
  if (!size_) return src;
  uint8_t* copy = args.scratch<uint8_t>(scratch_);
  const int64_t length = padded_ ? extents_[2] * pixel_size_ : 1;
  parallel_ranges(threads_, size_ / length, length, [&](Range lines, int) {
    if (!padded_)
      return copy_unsigned(src + lines.begin, lines.size(), integers.flip, copy + lines.begin);
    for (int64_t line = lines.begin; line < lines.end; ++line)
      copy_line(src, line, integers, copy + line * length);
  });
  return copy;
}

std::optional<Range> ByteSource::taps_inside(Range pixels) const {
  if (!padded_ || padded_->axes[0].kernel > 1) return {};
  const auto& [d, h, w] = padded_->axes;
  const int64_t line = pixels.begin / w.output;
  if (pixels.end > (line + 1) * w.output) return {};
  const Range lines = h.taps_inside(line % h.output);
  return Range{lines.begin * w.kernel, lines.end * w.kernel};
}

// The padding holds the zero point.
void ByteSource::copy_line(const uint8_t* src, int64_t line, const Integers& integers,
                           uint8_t* to) const {
  const auto& [d, h, w] = padded_->axes;
  const int64_t plane = line / extents_[1], image = plane / extents_[0];
  const int64_t y = line % extents_[1] - h.pad, z = plane % extents_[0] - d.pad;
  const int64_t before = std::min(w.pad, extents_[2]);
  const int64_t inside =
      h.contains(y) && d.contains(z) ? std::min(w.input, extents_[2] - before) : 0;
  const int zero = (integers.zeros ? *integers.zeros : 0) ^ integers.flip;
  std::memset(to, zero, before * pixel_size_);
  to += before * pixel_size_;
  const int64_t together = w.src_stride == pixel_size_ ? inside : 1;
  for (int64_t x = 0; x < inside; x += together) {
    const int64_t offset =
        image * padded_->batch_stride + z * d.src_stride + y * h.src_stride + x * w.src_stride;
    copy_unsigned(src + offset, together * pixel_size_, integers.flip, to + x * pixel_size_);
  }
  std::memset(to + inside * pixel_size_, zero, (extents_[2] - before - inside) * pixel_size_);
}

}  // namespace primserve
