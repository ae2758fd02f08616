// What gather and scatter demand of their indices.
#pragma once

#include "core/memory.h"

namespace primserve {

inline void check_indices(const Desc& indices) {
  check(indices, "indices");
  require(indices.data_type == ps_s32 || indices.data_type == ps_s64,
          "expected s32 or s64 indices, got ", indices);
}

inline void check_index(int64_t index, int64_t extent) {
  require(index >= -extent && index < extent, "index ", index, " is outside a table of ", extent,
          " entries");
}

}  // namespace primserve
