// The kernels that move data.
#pragma once

#include "kernels/kernels.h"

namespace primserve {

struct CopyKernels {
  // Both take any type of four bytes.
  void (*copy_rows)(const float* src, int64_t src_stride, float* dst, int64_t dst_stride,
                    int64_t rows, int64_t cols);
  // dst[c][r] = src[r][c]
  void (*transpose)(const float* src, int64_t src_stride, float* dst, int64_t dst_stride,
                    int64_t rows, int64_t cols);
};

}  // namespace primserve
