// Batched GEMMs over strided tensors, for any kind of weights: matmul and inner product.
#pragma once

#include "gemm/weights.h"

namespace primserve {

// Weights are [..., K, N], and their packed order has N before K.
Order matmul_order(int rank);

// Operands that are not in the kernel's layouts are copied to the scratchpad on each run. `k_run`
// is as for WeightKind::prepare_a.
Runner plan_matmul(Request& request, const Kernels& kernels, const WeightKind& kind,
                   const ps_matmul_desc_t& op, int64_t k_run);

}  // namespace primserve
