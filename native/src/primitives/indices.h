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

}  // namespace primserve
