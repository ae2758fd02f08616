// The format `byte_panels`, in which the int8 tile reads s8 weights.
//
// A panel holds the weights of `cols` outputs. Each of its steps has four bytes for each output.
// Notes follow, which a reorder derives: each output's sum as an s32, and then a bit for each step.
// It is set if two neighbours among a step's weights could overflow 16 bits, times bytes of 255.
#pragma once

#include "core/memory.h"

namespace primserve {

struct BytePanels {
  // Throws unless the descriptor has such a layout.
  explicit BytePanels(const Desc& desc);

  void write_notes(void* data) const;

  int64_t cols = 0;
  int64_t steps = 1;
  int64_t stride = 0;  // in bytes
  int64_t count = 1;
};

// In `order`, the axes that a sum runs over come after `outputs`. The last of them is cut in fours.
Desc in_byte_panels(const Desc& weights, const Order& order, int outputs, int cols);

}  // namespace primserve
