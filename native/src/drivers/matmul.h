// Batched matrix products over strided tensors: matmul, inner product and sgemm.
#pragma once

#include "core/primitive.h"

namespace primserve {

// The layout in which the tile reads weights [..., K, N].
Desc packed_weights(const Kernels& kernels, const Desc& weights);

// Operands in other layouts than the tile reads are copied to the scratchpad on each run.
Runner plan_matmul(Request& request, const Kernels& kernels, const ps_matmul_desc_t& op);

}  // namespace primserve
