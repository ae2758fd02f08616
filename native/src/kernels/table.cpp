#include "kernels/entries.h"

namespace primserve::PS_ISA {

void PS_INSTALL(Kernels& table) {
  static_assert(kMr <= kMaxMr && kInt8Mr <= kMr);
  table = {
      .isa = nullptr,
      .lanes = kLanes,
      .gemm_f32 = {kMr, kNr, 1, sizeof(float), sizeof(float), gemm_f32},
      .gemm_bf16 = {kMr, kNr, 1, sizeof(float), sizeof(uint16_t), gemm_bf16},
      .gemm_int8 = {},
      .gemv = gemv,
      .from_integers = from_integers,
      .to_integers = to_integers,
      .add_int8 = add_int8,
      .spin = spin,
      .winograd_input = winograd_input,
      .winograd_is_safe = winograd_is_safe,
      .winograd_weights = winograd_weights,
      .winograd_output = winograd_output,
      .cells_forward = cells_forward,
      .cells_backward = cells_backward,
      .depthwise = depthwise,
      .weighted_taps = weighted_taps,
      .pool_max = pool_max,
      .pool_sum = pool_sum,
      .pool_winners = pool_winners,
      .eltwise = eltwise,
      .eltwise_backward = eltwise_backward,
      .binary = binary,
      .standardize = standardize,
      .reduce = reduce,
      .softmax = softmax,
      .softmax_backward = softmax_backward,
      .transpose = transpose,
  };

  PS_INSTALL_INT8(table);
}

}  // namespace primserve::PS_ISA
