#include "kernels/entries.h"

namespace primserve::PS_ISA {

extern constexpr Kernels kernels = {
    .isa = PS_ISA_NAME,
    .lanes = kLanes,
    .tile_rows = kTileRows,
    .tile_cols = kTileCols,
    .byte_tile_rows = kByteTileRows,
    .multiply = multiply,
    .multiply_bf16 = multiply_bf16,
    .multiply_bytes = multiply_bytes,
    .from_integers = from_integers,
    .to_integers = to_integers,
    .add_bytes = add_bytes,
    .spin = spin,
    .winograd_input = winograd_input,
    .winograd_weights = winograd_weights,
    .winograd_output = winograd_output,
    .cells_forward = cells_forward,
    .cells_backward = cells_backward,
    .depthwise = depthwise,
    .blend = blend,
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

#if defined(PS_EXTENSION_NAME)
extern constexpr Kernels extended_kernels = [] {
  Kernels extended = kernels;
  extended.isa = PS_EXTENSION_NAME;
  extended.multiply_bytes = multiply_bytes_by_dot;
  return extended;
}();
#endif

}  // namespace primserve::PS_ISA
