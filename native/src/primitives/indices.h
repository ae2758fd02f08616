// What gather and scatter demand of their indices.
#pragma once

#include "tensor/descriptor.h"

namespace primserve {

inline void check_indices(const Desc& indices) {
  check(indices, "indices");
  require(indices.data_type == ps_s32 || indices.data_type == ps_s64,
          "expected s32 or s64 indices, got ", indices);
}

inline void check_index(int64_t index, int64_t size) {
  require(index >= -size && index < size, "index ", index, " is outside a table of ", size,
          " entries");
}

template <class Integer>
void check_all(const Integer* indices, int64_t count, int64_t size) {
  // Without a branch, this loop runs on vectors. A sign bit shows an index outside either end.
  uint64_t signs = 0;
  for (int64_t i = 0; i < count; ++i)
    signs |= (uint64_t(indices[i]) + uint64_t(size)) | (uint64_t(size - 1) - uint64_t(indices[i]));
  for (int64_t i = 0; signs >> 63 && i < count; ++i) check_index(indices[i], size);
}

// The row of a checked index. It is clamped, since the caller's buffer may have changed meanwhile.
inline int64_t row_of(int64_t index, int64_t size) {
  if (uint64_t(index) < uint64_t(size)) [[likely]]
    return index;
  index = std::clamp(index, -size, size - 1);
  return index < 0 ? index + size : index;
}

// Calls body(bytes), with a constant for the common sizes of one element, so that no copy of a
// single element calls memcpy.
template <class Body>
void with_row_size(int64_t bytes, const Body& body) {
  if (bytes == 4) return body(std::integral_constant<int64_t, 4>{});
  if (bytes == 8) return body(std::integral_constant<int64_t, 8>{});
  body(bytes);
}

}  // namespace primserve
