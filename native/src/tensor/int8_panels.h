// The format `byte_panels`, in which the int8 micro-kernel reads s8 weights.
//
// A panel holds nr outputs, as K groups of four weights each. A reorder then appends the
// compensation, which is each output's sum of weights as an s32, and the overflow mask. That has a
// bit for each K group, set if a pair of its weights times two values of 255 could overflow 16
// bits.
#pragma once

#include "tensor/descriptor.h"

namespace primserve {

struct Int8Panels {
  // Throws unless the descriptor has such a layout.
  explicit Int8Panels(const Desc& desc);

  void write_compensation(void* data) const;

  int64_t nr = 0;
  int64_t groups = 1;
  int64_t stride = 0;  // in bytes
  int64_t count = 1;
};

// In `order`, the axes of K come after `n_axis`. The last of them is cut into K groups.
Desc in_int8_panels(const Desc& weights, const Order& order, int n_axis, int nr);

}  // namespace primserve
