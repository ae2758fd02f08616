// Cuts tensors of any layouts into boxes, within each of which all of them are strided.
#pragma once

#include "drivers/nest.h"

namespace primserve {

struct Box {
  Offsets origin;
  Nest nest;
};

// Whether boxes_over takes these tensors: along each axis, every block divides the larger ones.
bool blocks_agree(const std::vector<Desc>& tensors);

// Covers the elements of the first tensor, whose shape the others share.
std::vector<Box> boxes_over(const std::vector<Desc>& tensors);

// Covers the padding of a tensor.
std::vector<Box> padding_boxes(const Desc& desc);

}  // namespace primserve
