#include "tensor/descriptor.h"

#include <climits>
#include <numeric>

#include "tensor/formats.h"
#include "tensor/int8_panels.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

// Far beyond any machine, yet sums of a few such sizes cannot overflow.
constexpr double kMaxElements = 0x1p52;

Desc without_layout(const Shape& shape, ps_data_type_t type, ps_memory_format_t format) {
  require(shape.size() <= PS_MAX_NDIMS, "a tensor has at most ", PS_MAX_NDIMS, " dimensions");
  size_of(type);
  Desc desc{ps_memory, int(shape.size()), {}, type, format, {}};
  double elements = 1;
  for (int axis = 0; axis < desc.ndims; ++axis) {
    // The margin leaves room to pad a size to whole blocks.
    require(shape[axis] >= 0 && shape[axis] <= INT_MAX - 64, "size ", shape[axis],
            " is out of range");
    desc.dims[axis] = int(shape[axis]);
    elements *= double(std::max<int64_t>(shape[axis], 1));
  }
  require(elements <= kMaxElements, "tensor ", desc, " is too large");
  return desc;
}

void check_layout(const Desc& desc) {
  const ps_blocking_desc_t& layout = blocking(desc);
  double reach = double(layout.offset_padding);
  int blocked_axes = 0;
  require(layout.offset_padding >= 0, "a layout's offset is negative");
  for (int axis = 0; axis < desc.ndims; ++axis) {
    const int block = layout.block_dims[axis];
    const int size = desc.dims[axis], padded = layout.padding_dims[axis];
    // Loops over a tensor nest at most two deeper than the highest rank.
    require(block >= 1 && padded >= size && padded <= round_up(size, block) &&
                (block == 1 || desc.ndims + ++blocked_axes <= PS_MAX_NDIMS + 2),
            "a layout's blocks are inconsistent");
    const int64_t inner = block == 1 ? 0 : layout.strides[1][axis];
    require(stride(desc, axis) >= 0 && inner >= 0, "a stride is negative");
    reach += double(stride(desc, axis)) * double(ceil_div(std::max(padded, 1), block)) +
             double(inner) * block;
  }
  require(reach <= kMaxElements * PS_MAX_NDIMS, "a tensor's strides are too large");
}

Desc laid_out(Desc desc, const Order& order, const std::vector<Block>& blocks) {
  ps_blocking_desc_t& layout = desc.layout_desc.blocking;
  std::fill_n(layout.block_dims, desc.ndims, 1);
  std::fill_n(layout.strides[1], desc.ndims, 1);
  int64_t step = 1;
  for (auto block = blocks.rbegin(); block != blocks.rend(); ++block) {
    if (layout.block_dims[block->axis] == 1) layout.strides[1][block->axis] = step;
    layout.block_dims[block->axis] *= block->size;
    step *= block->size;
  }
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    const int64_t count = ceil_div(desc.dims[*axis], layout.block_dims[*axis]);
    layout.padding_dims[*axis] = int(count * layout.block_dims[*axis]);
    layout.strides[0][*axis] = step;
    step *= std::max<int64_t>(count, 1);
  }
  return desc;
}

}  // namespace

Order row_major(int rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Order channels_last(int rank) {
  Order order = row_major(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Order order_of(const Desc& desc) {
  Order order = row_major(desc.ndims);
  // An axis of size 1 shares its stride with the axis outside it.
  std::ranges::stable_sort(order, std::greater(), [&](int axis) {
    return std::pair(stride(desc, axis), desc.dims[axis] > 1);
  });
  return order;
}

Block block_of(const Desc& desc) {
  for (int axis = 0; axis < desc.ndims; ++axis) {
    if (blocking(desc).block_dims[axis] > 1) return {axis, blocking(desc).block_dims[axis]};
  }
  return {};
}

Desc named_desc(const Shape& shape, ps_data_type_t type, ps_memory_format_t format) {
  if (shape.empty() || format == ps_format_undef) return {ps_memory, 0, {}, {}, {}, {}};
  if (format == ps_any) return without_layout(shape, type, format);
  const Format* found = find_format(format);
  require(found != nullptr, "format ", int(format), " does not name a layout");
  require(found->order.size() == shape.size(), "format ", name_of(format), " has ",
          found->order.size(), " dimensions, not ", shape.size());
  return laid_out(without_layout(shape, type, format), found->order, found->blocks);
}

Desc dense_desc(const Shape& shape, ps_data_type_t type, const Order& order, Block block) {
  return laid_out(without_layout(shape, type, ps_blocked), order,
                  std::vector(block.axis >= 0, block));
}

Desc strided_desc(const Shape& shape, ps_data_type_t type, const Shape& strides) {
  Desc desc = row_major_desc(shape, type);
  std::ranges::copy(strides, desc.layout_desc.blocking.strides[0]);
  check_layout(desc);
  return desc;
}

void check(const Desc& desc, const char* name) {
  require(desc.ndims > 0 && desc.ndims <= PS_MAX_NDIMS && desc.format != ps_format_undef, name,
          " is not a valid memory descriptor");
  without_layout(shape(desc), desc.data_type, desc.format);
  if (desc.format == ps_any) return;
  require(desc.format == ps_blocked || desc.format == ps_byte_panels || find_format(desc.format),
          name, " has an unknown format");
  check_layout(desc);
  if (desc.format == ps_byte_panels) Int8Panels{desc};
}

void check_axis(int axis, const Desc& desc) {
  require(axis >= 0 && axis < desc.ndims, "tensor ", desc, " has no axis ", axis);
}

bool resolve_layout(Desc& desc, const Order& order, Block block) {
  if (!present(desc)) return true;
  Desc wanted = dense_desc(shape(desc), desc.data_type, order, block);
  if (desc.format == ps_any) desc = wanted;
  wanted.layout_desc.blocking.offset_padding = blocking(desc).offset_padding;
  return same_layout(desc, wanted);
}

bool same_layout(const Desc& a, const Desc& b) {
  if (a.ndims != b.ndims || !std::equal(a.dims, a.dims + a.ndims, b.dims)) return false;
  if (a.data_type != b.data_type || a.format == ps_any || b.format == ps_any) return false;
  if (element_count(a) == 0) return true;
  for (int axis = 0; axis < a.ndims; ++axis) {
    const int block = blocking(a).block_dims[axis];
    if (block != blocking(b).block_dims[axis]) return false;
    if (a.dims[axis] > block && stride(a, axis) != stride(b, axis)) return false;
    if (block == 1) continue;
    if (blocking(a).padding_dims[axis] != blocking(b).padding_dims[axis] ||
        offset_along(a, axis, 1) != offset_along(b, axis, 1) ||
        offset_along(a, axis, block - 1) != offset_along(b, axis, block - 1))
      return false;
  }
  return has_compensation(a) == has_compensation(b) && compensated_axes(a) == compensated_axes(b) &&
         blocking(a).offset_padding == blocking(b).offset_padding;
}

bool is_dense(const Desc& desc) {
  Desc copy = desc;
  return is_plain(desc) && resolve_layout(copy, order_of(desc));
}

bool broadcasts_to(const Desc& desc, const Desc& target) {
  return desc.ndims == target.ndims &&
         std::equal(desc.dims, desc.dims + desc.ndims, target.dims,
                    [](int size, int wanted) { return size == wanted || size == 1; });
}

int64_t element_count(const Desc& desc, int first_axis, int last_axis) {
  return std::accumulate(desc.dims + first_axis, desc.dims + std::min(desc.ndims, last_axis),
                         int64_t{1}, std::multiplies());
}

int64_t byte_size(const Desc& desc) {
  if (!present(desc) || desc.format == ps_any || element_count(desc) == 0) return 0;
  if (desc.format == ps_byte_panels) return Int8Panels(desc).count * Int8Panels(desc).stride;
  const ps_blocking_desc_t& layout = blocking(desc);
  int64_t last = layout.offset_padding, sums = compensated_axes(desc) ? 1 : 0;
  for (int axis = 0; axis < desc.ndims; ++axis) {
    last += offset_along(desc, axis, layout.padding_dims[axis] - 1);
    if (axis < compensated_axes(desc)) sums *= layout.padding_dims[axis];
  }
  return (last + 1) * size_of(desc.data_type) + sums * size_of(ps_s32);
}

std::string format_name(const Desc& desc) {
  if (!present(desc)) return "undef";
  if (desc.format == ps_any) return "any";
  if (find_format(desc.format)) return name_of(desc.format);
  std::vector<Block> blocks;
  for (int axis = 0; axis < desc.ndims; ++axis) {
    if (const int size = blocking(desc).block_dims[axis]; size > 1) blocks.push_back({axis, size});
  }
  std::ranges::sort(blocks, std::greater(),
                    [&](Block b) { return blocking(desc).strides[1][b.axis]; });
  return tag_of(order_of(desc), blocks);
}

std::string shape_text(const Desc& desc) {
  std::string text;
  for (int64_t size : shape(desc)) text += join(text.empty() ? "" : "x", size);
  return text;
}

}  // namespace primserve

std::ostream& operator<<(std::ostream& out, const ps_memory_desc_t& desc) {
  return out << ps_dt2str(desc.data_type) << ' ' << primserve::shape_text(desc);
}
