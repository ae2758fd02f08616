// The geometry that convolution and pooling share.
#pragma once

#include "core/primitive.h"
#include "platform/thread_pool.h"
#include "tensor/descriptor.h"

namespace primserve {

struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t spacing = 1;  // between taps: 1 is dense
  int64_t pad = 0;
  int64_t src_stride = 0;

  int64_t input_at(int64_t out, int64_t tap) const { return out * stride - pad + tap * spacing; }
  bool contains(int64_t at) const { return uint64_t(at) < uint64_t(input); }

  // The output whose tap falls on an input, or -1.
  int64_t output_at(int64_t in, int64_t tap) const {
    const int64_t at = in + pad - tap * spacing;
    return at >= 0 && at % stride == 0 && at / stride < output ? at / stride : -1;
  }

  // The taps of an output that fall inside the input.
  Range taps_inside(int64_t out) const {
    const int64_t first = input_at(out, 0), last = input_at(out, kernel - 1);
    const int64_t begin = first < 0 ? std::min(kernel, ceil_div(-first, spacing)) : 0;
    const int64_t end = last < input ? kernel : kernel - ceil_div(last - input + 1, spacing);
    return {begin, std::max(begin, end)};
  }

  // The outputs whose taps all fall inside.
  Range interior() const;
};

// An image of the batch, and coordinates in it.
struct Pixel {
  int64_t n, z, y, x;
};

// Coordinates and offset in src: of a window's corner, or from there to one of its taps.
struct Place {
  int64_t z, y, x, offset;
};

// Depth, height and width. Those that a tensor lacks have size 1.
struct Window {
  // `op` is a convolution or pooling descriptor, and `kernel` its spatial sizes.
  template <class Op>
  Window(const Op& op, const int* kernel)
      : Window(op.src_desc, op.dst_desc, kernel, op.strides, op.dilates, op.padding) {}

  // Throws unless the sizes agree.
  Window(const Desc& src, const Desc& dst, const int* kernel, const int* strides,
         const int* dilates, const ps_dims_t* padding);

  int64_t volume() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  int64_t output_pixels() const { return axes[0].output * axes[1].output * axes[2].output; }

  // Pixels are numbered in row-major order over the whole batch.
  Pixel output_pixel(int64_t index) const { return unravel(index, &WindowAxis::output); }
  Pixel input_pixel(int64_t index) const { return unravel(index, &WindowAxis::input); }
  // Moves on by `count` outputs, at most to the start of the next image row.
  void advance(Pixel& out, int64_t count = 1) const {
    if ((out.x += count) < axes[2].output) return;
    if (out.x = 0; ++out.y < axes[1].output) return;
    if (out.y = 0; ++out.z < axes[0].output) return;
    out = {out.n + 1, 0, 0, 0};
  }

  // Where an output's window begins, which may be in the padding.
  Place corner(const Pixel& out) const {
    const auto& [d, h, w] = axes;
    const int64_t z = d.input_at(out.z, 0), y = h.input_at(out.y, 0), x = w.input_at(out.x, 0);
    return {z, y, x, out.n * batch_stride + z * d.src_stride + y * h.src_stride + x * w.src_stride};
  }
  bool contains_row(const Place& corner, const Place& tap) const {
    return axes[0].contains(corner.z + tap.z) && axes[1].contains(corner.y + tap.y);
  }
  bool contains(const Place& corner, const Place& tap) const {
    return contains_row(corner, tap) && axes[2].contains(corner.x + tap.x);
  }

  Place tap(int64_t index) const {
    const auto& [d, h, w] = axes;
    const int64_t z = index / (h.kernel * w.kernel) * d.spacing;
    const int64_t y = index / w.kernel % h.kernel * h.spacing, x = index % w.kernel * w.spacing;
    return {z, y, x, z * d.src_stride + y * h.src_stride + x * w.src_stride};
  }

  // Calls body(input index, tap) for the taps of an output element that fall inside the input.
  // The tap's coordinates are at the same places as the index's spatial ones.
  template <class Body>
  void for_each_tap(const Index& out, const Body& body) const {
    Index in = out, tap = {};
    visit_taps(3 - rank, out, in, tap, body);
  }

  // The reverse: calls body(output index, tap) for the outputs that read an input element.
  template <class Body>
  void for_each_reader(const Index& in, const Body& body) const {
    Index out = in, tap = {};
    visit_readers(3 - rank, in, out, tap, body);
  }

  // The verbose form, such as _ih9oh9kh3sh1dh0ph1.
  std::string describe(bool with_dilation) const;

  int rank;
  int64_t batch;
  int64_t batch_stride;
  WindowAxis axes[3];

 private:
  Pixel unravel(int64_t index, int64_t WindowAxis::* size) const {
    const int64_t row = index / axes[2].*size, plane = row / axes[1].*size;
    return {plane / axes[0].*size, plane % axes[0].*size, row % axes[1].*size,
            index % axes[2].*size};
  }

  template <class Body>
  void visit_taps(int axis, const Index& out, Index& in, Index& tap, const Body& body) const {
    if (axis == 3) return body(in, tap);
    const int at = axis + rank - 1;
    const Range taps = axes[axis].taps_inside(out[at]);
    for (tap[at] = taps.begin; tap[at] < taps.end; ++tap[at]) {
      in[at] = axes[axis].input_at(out[at], tap[at]);
      visit_taps(axis + 1, out, in, tap, body);
    }
  }

  template <class Body>
  void visit_readers(int axis, const Index& in, Index& out, Index& tap, const Body& body) const {
    if (axis == 3) return body(out, tap);
    const int at = axis + rank - 1;
    for (tap[at] = 0; tap[at] < axes[axis].kernel; ++tap[at]) {
      out[at] = axes[axis].output_at(in[at], tap[at]);
      if (out[at] >= 0) visit_readers(axis + 1, in, out, tap, body);
    }
  }
};

// Copies the spatial arguments of a ps_*_desc_init function into its descriptor.
template <class Op>
void set_window(Op& op, const int* strides, const int* dilates, const int* padding_l,
                const int* padding_r) {
  const int rank = op.src_desc.ndims - 2;
  require(rank >= 1 && rank <= 3, "a window has 1 to 3 spatial dimensions, not ", rank);
  require(op.padding_kind == ps_padding_zero, "unknown padding kind");
  std::copy_n(&deref(strides), rank, op.strides);
  if (dilates) std::copy_n(dilates, rank, op.dilates);
  std::copy_n(&deref(padding_l), rank, op.padding[0]);
  std::copy_n(padding_r ? padding_r : padding_l, rank, op.padding[1]);
}

}  // namespace primserve
