// The gradients of weights and biases, which are sums over pixels.
#pragma once

#include "core/primitive.h"

namespace primserve {

// These take a forward convolution, and write PS_ARG_WEIGHTS from PS_ARG_SRC and PS_ARG_DST.
Runner plan_depthwise_weights(Request& request, const Kernels& kernels);
Runner plan_gemm_weights(Request& request, const Kernels& kernels);

// Adds PS_ARG_DIFF_BIAS, if it is wanted, to what `run` computes. Empty if the layouts do not suit.
Runner with_bias_gradient(Runner run, Request& request, const Kernels& kernels,
                          const Desc& diff_bias, const Desc& diff_dst);

}  // namespace primserve
