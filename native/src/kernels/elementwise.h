// Elementwise operations on rows of floats.
#pragma once

#include "kernels/output.h"

namespace primserve {

// Rows that lie `stride` apart, each of which is an Operand.
struct OperandRows {
  const float* data;
  bool varies;
  int64_t stride;
};

struct ElementwiseKernels {
  void (*eltwise)(const PostOpArgs& op, const float* src, float* dst, int64_t count);
  // The same on rows that lie `stride` apart, in src and in dst.
  void (*eltwise_rows)(const PostOpArgs& op, const float* src, float* dst, int64_t rows,
                       int64_t cols, int64_t stride);
  // `saved` is src or dst, as the algorithm says. With an operand it is a PReLU of those slopes.
  void (*eltwise_backward)(const PostOpArgs& op, const float* saved, const float* diff_dst,
                           float* diff_src, int64_t count);
  // Also takes ps_eltwise_relu, whose slopes are then b.
  void (*binary)(ps_alg_kind_t alg, Operand a, Operand b, float* dst, int64_t count);
  void (*binary_rows)(ps_alg_kind_t alg, OperandRows a, OperandRows b, float* dst,
                      int64_t dst_stride, int64_t rows, int64_t cols);
  // dst = (src - mean) * factor * scale + shift
  void (*standardize)(const float* src, Operand mean, float factor, Operand scale, Operand shift,
                      float* dst, int64_t count);
};

}  // namespace primserve
