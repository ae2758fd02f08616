// BLAS's GEMM on 8-bit integers. A matmul gives the sums, and the offsets are applied to those.
#pragma once

#include "primitives/selection.h"

namespace primserve {

// C = alpha (A + a_offset) (B + b_offset) + beta C + c_offsets, with any strides.
struct IntegerGemm {
  void run(int threads, const void* a_data, const void* b_data, const int32_t* offsets,
           int32_t* c_data) const;

  Desc a, b, c, c_offsets;
  int64_t a_offset, b_offset;
  double alpha, beta;
};

}  // namespace primserve
