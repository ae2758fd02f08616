// What the names of formats mean.
#pragma once

#include "tensor/descriptor.h"

namespace primserve {

struct Format {
  Order order;                // of the axes, or of their whole blocks
  std::vector<Block> blocks;  // the inside of a block, outermost first
  int compensated_axes = 0;
  std::string tag;  // the name, with a, b, c... for the axes

  // An axis that occurs twice in `blocks`: the inner size, and the stride of the outer part.
  Block split = {};
  int64_t split_stride = 0;
};

// NULL unless the format names a layout.
const Format* find_format(ps_memory_format_t format);

// The descriptor with a format's name, if one fits its layout. Formats that lie alike differ in
// whether they are for weights, and for an RNN.
Desc with_name(Desc desc, bool is_weights, bool is_recurrent);

std::string tag_of(const Order& order, const std::vector<Block>& blocks);

}  // namespace primserve
