// The source of an int8 convolution. The kernels find every value of a window at a fixed offset
// from its corner, so a source with padding is first copied to the scratchpad with that padding
// written out.
#pragma once

#include "gemm/weights.h"
#include "tensor/window.h"

namespace primserve {

struct Int8Source {
  StagedOperand values;  // as u8, with the zero point as padding
  Window window;         // over those, and so without padding
  int64_t channel_stride;
};

// The kernel reads runs of `run` neighbouring values: of pixels if `is_planar`, else of channels.
// Empty if the copy would be nearly all padding.
std::optional<Int8Source> stage_int8_source(Request& request, const Desc& src, const Window& window,
                                            bool is_planar, int64_t run);

}  // namespace primserve
