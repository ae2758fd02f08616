// Batched matrix products over strided tensors: matmul, inner product and sgemm.
#pragma once

#include "drivers/live_rows.h"
#include "drivers/nest.h"

namespace primserve {

inline bool suits_float_tile(const Desc& weights) {
  return weights.data_type == ps_f32 || weights.data_type == ps_bf16;
}

// The leading axes of a matmul. With one set of weights, they make one tall product.
struct BatchOfProducts {
  BatchOfProducts(Request& request, const Desc& src, const Desc& weights, const Desc& dst);

  int64_t count;
  int64_t rows;
  int64_t src_stride;
  Nest nest;  // over the batch's number, src and weights
  LiveRows live;
};

// The layout in which the tile reads weights [..., K, N].
Desc packed_weights(const Kernels& kernels, const Desc& weights);

// Operands in other layouts than the tile reads are copied to the scratchpad on each run.
Runner plan_matmul(Request& request, const Kernels& kernels, const ps_matmul_desc_t& op);

}  // namespace primserve
