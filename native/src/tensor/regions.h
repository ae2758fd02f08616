// Cuts tensors of any layouts into regions, within each of which all of them are strided.
#pragma once

#include "tensor/loop_nest.h"

namespace primserve {

struct Region {
  Offsets origin;
  LoopNest nest;
};

// Whether regions_over takes these tensors: along each axis, every block divides the larger ones.
bool blocks_agree(const std::vector<Desc>& tensors);

// Covers the elements of the first tensor, whose shape the others share.
std::vector<Region> regions_over(const std::vector<Desc>& tensors);

// Covers the padding of a tensor.
std::vector<Region> padding_regions(const Desc& desc);

}  // namespace primserve
