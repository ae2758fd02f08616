// Reductions and softmax along an axis.
#pragma once

#include "kernels/kernels.h"

namespace primserve {

// An axis of `count` values, `stride` apart, in each of `cols` adjacent columns. With a stride of 1
// it is one contiguous row.
struct Axes {
  int64_t count;
  int64_t stride;
  int64_t cols;
};

// kSquaredDeviation measures from the values that the destination holds.
enum class Fold { kMax, kMin, kSum, kMean, kProduct, kSquaredDeviation };

struct ReduceKernels {
  void (*reduce)(Fold fold, const float* src, float* dst, Axes axes);
  void (*softmax)(ps_alg_kind_t alg, const float* src, float* dst, Axes axes);
  void (*softmax_backward)(ps_alg_kind_t alg, const float* dst, const float* diff_dst,
                           float* diff_src, Axes axes);
};

}  // namespace primserve
