// Memory descriptors: shapes, and where each element lies.
#pragma once

#include <array>
#include <iosfwd>
#include <string>
#include <vector>

#include "core/data_type.h"
#include "core/range.h"

namespace primserve {

using Shape = std::vector<int64_t>;
using Index = std::array<int64_t, PS_MAX_NDIMS>;
using Order = std::vector<int>;  // axes, outermost first

// One axis split into blocks, which then lie innermost. Named formats of weights may split more:
// block_of gives only the first, while same_layout and offset_of take all into account.
struct Block {
  int axis = -1;
  int size = 1;
};

inline const ps_blocking_desc_t& blocking(const Desc& desc) { return desc.layout_desc.blocking; }
inline int64_t stride(const Desc& desc, int axis) { return blocking(desc).strides[0][axis]; }
inline bool present(const Desc& desc) { return desc.ndims != 0; }
inline Shape shape(const Desc& desc) { return {desc.dims, desc.dims + desc.ndims}; }
inline Desc optional(const Desc* desc) { return desc ? *desc : Desc{}; }

inline bool all_f32(std::initializer_list<const Desc*> descs) {
  return std::ranges::all_of(descs, [](auto* d) { return !present(*d) || d->data_type == ps_f32; });
}

Order row_major(int rank);
Order channels_last(int rank);
Order order_of(const Desc& desc);
Block block_of(const Desc& desc);
inline bool is_plain(const Desc& desc) { return block_of(desc).axis < 0; }

Desc named_desc(const Shape& shape, ps_data_type_t type, ps_memory_format_t format);
Desc dense_desc(const Shape& shape, ps_data_type_t type, const Order& order, Block block = {});
Desc strided_desc(const Shape& shape, ps_data_type_t type, const Shape& strides);
inline Desc row_major_desc(const Shape& shape, ps_data_type_t type = ps_f32) {
  return dense_desc(shape, type, row_major(int(shape.size())));
}

// Throws unless the descriptor is present and sound, and its size fits in an address space.
void check(const Desc& desc, const char* name);
void check_axis(int axis, const Desc& desc);

// Gives the layout to a descriptor of format `any`. Returns whether it now has that layout.
bool resolve_layout(Desc& desc, const Order& order, Block block = {});

bool same_layout(const Desc& a, const Desc& b);
bool is_dense(const Desc& desc);
bool broadcasts_to(const Desc& desc, const Desc& target);
// The size that two broadcast to, or -1.
inline int broadcast_size(int a, int b) { return a == 1 ? b : b == 1 || a == b ? a : -1; }
int64_t element_count(const Desc& desc, int first_axis = 0, int last_axis = PS_MAX_NDIMS);
int64_t byte_size(const Desc& desc);

// In elements, from the first one. An axis of size 1 ignores its index, and so broadcasts.
int64_t offset_of(const Desc& desc, const Index& index);

// NULL for a number that is no format.
const char* name_of(ps_memory_format_t format);
std::string format_name(const Desc& desc);
std::string shape_text(const Desc& desc);

}  // namespace primserve

std::ostream& operator<<(std::ostream& out, const ps_memory_desc_t& desc);
