// The inside of blocked layouts, and windows on tensors.
#pragma once

#include <optional>

#include "tensor/descriptor.h"

namespace primserve {

// How far, in elements, an index along one axis lies from index 0.
int64_t offset_along(const Desc& desc, int axis, int64_t index);

// The sizes of an axis's blocks: none, one, or in a format such as OIhw8i16o2i two.
Shape blocks_along(const Desc& desc, int axis);

bool has_padding(const Desc& desc);

// How many leading axes index the sums that follow the weights of an _s8s8 format; else 0.
int compensated_axes(const Desc& desc);

// Whether sums of the weights are stored with them.
inline bool has_compensation(const Desc& desc) {
  return desc.format == ps_byte_panels || compensated_axes(desc);
}

// The part of a tensor that begins at `origin`, if the layout can describe it.
std::optional<Desc> window_of(const Desc& desc, const Shape& sizes, const Shape& origin);

// A tensor that broadcasts to `output` is seen as a matrix: `col_axis` gives its columns, and the
// other axes, in logical order, its rows. This is its row stride, if it has just one.
std::optional<int64_t> row_stride(const Desc& tensor, const Desc& output, int col_axis);

// Whether the elements along an axis are neighbours in memory.
inline bool is_contiguous(const Desc& desc, int axis) {
  return is_plain(desc) && (desc.dims[axis] <= 1 || stride(desc, axis) == 1);
}

}  // namespace primserve
