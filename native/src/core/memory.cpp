#include "core/memory.h"

#include <climits>
#include <numeric>
#include <string_view>

namespace primserve {
namespace {

// Far beyond any machine, yet sums of a few such sizes cannot overflow.
constexpr double kMaxElements = 0x1p52;

// Letters are logical axes, outermost first.
struct Format {
  ps_memory_format_t format;
  std::string_view name;
  std::string_view axes;
  Block block = {};
};

#define FORMAT(name, ...) {ps_##name, #name, __VA_ARGS__}
// clang-format off
constexpr Format kFormats[] = {
    FORMAT(x, "a"),           FORMAT(nc, "ab"),         FORMAT(ncw, "abc"),
    FORMAT(nwc, "acb"),       FORMAT(nchw, "abcd"),     FORMAT(nhwc, "acdb"),
    FORMAT(chwn, "bcda"),     FORMAT(ncdhw, "abcde"),   FORMAT(ndhwc, "acdeb"),
    FORMAT(oi, "ab"),         FORMAT(io, "ba"),         FORMAT(oiw, "abc"),
    FORMAT(wio, "cba"),       FORMAT(oihw, "abcd"),     FORMAT(hwio, "cdba"),
    FORMAT(ihwo, "bcda"),     FORMAT(iohw, "bacd"),     FORMAT(oidhw, "abcde"),
    FORMAT(dhwio, "cdeba"),   FORMAT(goiw, "abcd"),     FORMAT(goihw, "abcde"),
    FORMAT(hwigo, "decab"),   FORMAT(giohw, "acbde"),   FORMAT(goidhw, "abcdef"),
    FORMAT(ntc, "bac"),       FORMAT(tnc, "abc"),       FORMAT(ldsnc, "abcde"),
    FORMAT(ldigo, "abcde"),   FORMAT(ldgoi, "abdec"),   FORMAT(ldgo, "abcd"),
    FORMAT(nCw8c, "abc", {1, 8}),       FORMAT(nCw16c, "abc", {1, 16}),
    FORMAT(nChw8c, "abcd", {1, 8}),     FORMAT(nChw16c, "abcd", {1, 16}),
    FORMAT(nCdhw8c, "abcde", {1, 8}),   FORMAT(nCdhw16c, "abcde", {1, 16}),
};
// clang-format on
#undef FORMAT

const Format* find_format(ps_memory_format_t format) {
  const auto found = std::ranges::find(kFormats, format, &Format::format);
  return found == std::end(kFormats) ? nullptr : found;
}

Desc without_layout(const Shape& shape, ps_data_type_t type, ps_memory_format_t format) {
  require(shape.size() <= PS_MAX_NDIMS, "a tensor has at most ", PS_MAX_NDIMS, " dimensions");
  size_of(type);
  Desc desc{ps_memory, int(shape.size()), {}, type, format, {}};
  double elements = 1;
  for (int axis = 0; axis < desc.ndims; ++axis) {
    // The margin leaves room to pad an extent to whole blocks.
    require(shape[axis] >= 0 && shape[axis] <= INT_MAX - 64, "extent ", shape[axis],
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
    require(block >= 1 && layout.padding_dims[axis] == round_up(desc.dims[axis], block) &&
                (block == 1 || (layout.strides[1][axis] == 1 && ++blocked_axes == 1)),
            "a layout's blocks are inconsistent");
    require(stride(desc, axis) >= 0, "a stride is negative");
    reach += double(stride(desc, axis)) * (layout.padding_dims[axis] / block);
  }
  require(reach <= kMaxElements * PS_MAX_NDIMS, "a tensor's strides are too large");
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
  // An axis of extent 1 shares its stride with the axis outside it.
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
  require(found->axes.size() == shape.size(), "format ", found->name, " has ", found->axes.size(),
          " dimensions, not ", shape.size());
  Order order;
  for (char letter : found->axes) order.push_back(letter - 'a');
  Desc desc = dense_desc(shape, type, order, found->block);
  desc.format = format;
  return desc;
}

Desc dense_desc(const Shape& shape, ps_data_type_t type, const Order& order, Block block) {
  Desc desc = without_layout(shape, type, ps_blocked);
  ps_blocking_desc_t& layout = desc.layout_desc.blocking;
  int64_t step = block.size;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    const int size = *axis == block.axis ? block.size : 1;
    layout.block_dims[*axis] = size;
    layout.padding_dims[*axis] = int(round_up(shape[*axis], size));
    layout.strides[0][*axis] = step;
    layout.strides[1][*axis] = 1;
    step *= std::max<int64_t>(ceil_div(shape[*axis], size), 1);
  }
  return desc;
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
  if (desc.format != ps_any) check_layout(desc);
}

void check_axis(int axis, const Desc& desc) {
  require(axis >= 0 && axis < desc.ndims, "tensor ", desc, " has no axis ", axis);
}

bool settle(Desc& desc, const Order& order, Block block) {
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
  }
  return blocking(a).offset_padding == blocking(b).offset_padding;
}

bool is_dense(const Desc& desc) {
  Desc copy = desc;
  return is_plain(desc) && settle(copy, order_of(desc));
}

bool broadcasts_to(const Desc& desc, const Desc& target) {
  return desc.ndims == target.ndims &&
         std::equal(desc.dims, desc.dims + desc.ndims, target.dims,
                    [](int extent, int wanted) { return extent == wanted || extent == 1; });
}

int64_t element_count(const Desc& desc, int first_axis, int last_axis) {
  return std::accumulate(desc.dims + first_axis, desc.dims + std::min(desc.ndims, last_axis),
                         int64_t{1}, std::multiplies());
}

int64_t byte_size(const Desc& desc) {
  if (!present(desc) || desc.format == ps_any || element_count(desc) == 0) return 0;
  const ps_blocking_desc_t& layout = blocking(desc);
  int64_t last = layout.offset_padding + block_of(desc).size - 1;
  for (int axis = 0; axis < desc.ndims; ++axis) {
    last += (layout.padding_dims[axis] / layout.block_dims[axis] - 1) * stride(desc, axis);
  }
  return (last + 1) * size_of(desc.data_type);
}

int64_t offset_of(const Desc& desc, const Index& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < desc.ndims; ++axis) {
    if (desc.dims[axis] == 1) continue;
    const int64_t i = index[axis], block = blocking(desc).block_dims[axis];
    offset += block == 1 ? i * stride(desc, axis) : i / block * stride(desc, axis) + i % block;
  }
  return offset;
}

std::string format_name(const Desc& desc) {
  if (!present(desc)) return "undef";
  if (desc.format == ps_any) return "any";
  if (const Format* found = find_format(desc.format)) return std::string(found->name);
  const Block block = block_of(desc);
  std::string name;
  for (int axis : order_of(desc)) name += char((axis == block.axis ? 'A' : 'a') + axis);
  return block.axis < 0 ? name : join(name, block.size, char('a' + block.axis));
}

std::string shape_text(const Desc& desc) {
  std::string text;
  for (int64_t extent : shape(desc)) text += join(text.empty() ? "" : "x", extent);
  return text;
}

}  // namespace primserve

std::ostream& operator<<(std::ostream& out, const ps_memory_desc_t& desc) {
  return out << ps_dt2str(desc.data_type) << ' ' << primserve::shape_text(desc);
}
