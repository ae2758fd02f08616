#include "tensor/layout.h"

#include "tensor/formats.h"

namespace primserve {

int64_t offset_along(const Desc& desc, int axis, int64_t index) {
  const int block = blocking(desc).block_dims[axis];
  if (block == 1) return index * stride(desc, axis);
  int64_t offset = index / block * stride(desc, axis), within = index % block;
  const Format* format = find_format(desc.format);
  if (format && format->split.axis == axis) {
    offset += within / format->split.size * format->split_stride;
    within %= format->split.size;
  }
  return offset + within * blocking(desc).strides[1][axis];
}

int64_t offset_of(const Desc& desc, const Index& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < desc.ndims; ++axis) {
    if (desc.dims[axis] != 1) offset += offset_along(desc, axis, index[axis]);
  }
  return offset;
}

Shape blocks_along(const Desc& desc, int axis) {
  const int block = blocking(desc).block_dims[axis];
  if (block == 1) return {};
  const Format* format = find_format(desc.format);
  return format && format->split.axis == axis ? Shape{format->split.size, block} : Shape{block};
}

bool has_padding(const Desc& desc) {
  return !is_plain(desc) &&
         !std::equal(desc.dims, desc.dims + desc.ndims, blocking(desc).padding_dims);
}

int compensated_axes(const Desc& desc) {
  const Format* format = find_format(desc.format);
  return format && desc.data_type == ps_s8 ? format->compensated_axes : 0;
}

std::optional<Desc> window_of(const Desc& desc, const Shape& sizes, const Shape& origin) {
  if (has_compensation(desc)) return {};
  Desc window = desc;
  ps_blocking_desc_t& layout = window.layout_desc.blocking;
  for (int axis = 0; axis < desc.ndims; ++axis) {
    if (origin[axis] % layout.block_dims[axis]) return {};
    // What follows a window that ends early is its neighbour's data, not padding.
    const bool is_last = origin[axis] + sizes[axis] == desc.dims[axis];
    window.dims[axis] = int(sizes[axis]);
    layout.padding_dims[axis] =
        int(is_last ? layout.padding_dims[axis] - origin[axis] : sizes[axis]);
    layout.offset_padding += offset_along(desc, axis, origin[axis]);
  }
  return window;
}

std::optional<int64_t> row_stride(const Desc& tensor, const Desc& output, int col_axis) {
  if (!is_plain(tensor)) return {};
  if (element_count(output) == 0) return 0;
  int64_t result = 0, rows_inside = 1;
  for (int axis = output.ndims - 1; axis >= 0; --axis) {
    if (axis == col_axis || output.dims[axis] == 1) continue;
    const int64_t step = tensor.dims[axis] == 1 ? 0 : stride(tensor, axis);
    if (rows_inside == 1) result = step;
    if (step != result * rows_inside) return {};
    rows_inside *= output.dims[axis];
  }
  return result;
}

}  // namespace primserve
