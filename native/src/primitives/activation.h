// The eltwise algorithms on single numbers.
#pragma once

#include "primserve.h"

namespace primserve {

double eltwise_value(ps_alg_kind_t alg, double x, double alpha, double beta);

// The derivative, from the function's result if the algorithm takes dst and else from its argument.
double eltwise_slope(ps_alg_kind_t alg, double x, double alpha, double beta);

inline bool takes_dst(ps_alg_kind_t alg) {
  return alg >= ps_eltwise_relu_use_dst_for_bwd && alg <= ps_eltwise_clip_v2_use_dst_for_bwd;
}

}  // namespace primserve
