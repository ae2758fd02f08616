// The inside of blocked layouts, and windows on tensors.
#pragma once

#include <optional>

#include "core/memory.h"

namespace primserve {

// How far, in elements, an index along one axis lies from index 0.
int64_t offset_along(const Desc& desc, int axis, int64_t index);

// The sizes of an axis's blocks: none, one, or in a format such as OIhw8i16o2i two.
Shape blocks_along(const Desc& desc, int axis);

bool has_padding(const Desc& desc);

// How many leading axes index the sums that follow the weights of an _s8s8 format; else 0.
int compensated_axes(const Desc& desc);

// Whether values that are derived from the elements lie among or after them.
inline bool has_appendix(const Desc& desc) {
  return desc.format == ps_byte_panels || compensated_axes(desc);
}

// The part of a tensor that begins at `origin`, if the layout can describe it.
std::optional<Desc> window_of(const Desc& desc, const Shape& extents, const Shape& origin);

}  // namespace primserve
