// Pooling of tensors whose channels lie last.
#pragma once

#include "tensor/window.h"

namespace primserve {

struct Pooling {
  Runner forward(Request& request, const Kernels& kernels) const;
  // Needs a dense `src`. Here it and `dst` describe the gradients.
  Runner backward(Request& request, const Kernels& kernels) const;

  ps_alg_kind_t alg;
  Window window;
  const Desc& src;
  const Desc& dst;
  int64_t dst_stride;          // from pixel to pixel
  ps_data_type_t winner_type;  // u8 or s32, or undefined without a workspace
  bool planar = false;  // both are row-major instead, which only a maximum's backward pass takes
};

Runner plan_int8_pooling(Request& request, const Kernels& kernels);

}  // namespace primserve
