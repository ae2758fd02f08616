// Vectorised convolutions. All want channels last; pixels may lie further apart than their
// channels.
#pragma once

#include "drivers/epilogue.h"
#include "drivers/window.h"

namespace primserve {

// A convolution's extents, with channels counted per group.
struct Convolution {
  explicit Convolution(const ps_convolution_desc_t& op)
      : grouped(op.weights_desc.ndims > op.src_desc.ndims),
        groups(grouped ? op.weights_desc.dims[0] : 1),
        outputs(op.weights_desc.dims[grouped]),
        inputs(op.weights_desc.dims[grouped + 1]),
        window(op, op.weights_desc.dims + grouped + 2) {}

  bool grouped;  // the weights have a leading axis of groups
  int64_t groups;
  int64_t outputs;
  int64_t inputs;
  Window window;
};

Runner plan_depthwise_convolution(Request& request, const Kernels& kernels);
Runner plan_gemm_convolution(Request& request, const Kernels& kernels);

}  // namespace primserve
