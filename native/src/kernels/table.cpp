#include "kernels/entries.h"

namespace primserve::PS_ISA {

extern const Kernels kernels = {
    .isa = PS_ISA_NAME,
    .lanes = kLanes,
    .tile_rows = kTileRows,
    .tile_cols = kTileCols,
    .multiply = multiply,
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

}  // namespace primserve::PS_ISA
