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
    .pool_max = pool_max,
    .pool_sum = pool_sum,
    .eltwise = eltwise,
    .binary = binary,
    .standardize = standardize,
    .reduce = reduce,
    .softmax = softmax,
    .transpose = transpose,
};

}  // namespace primserve::PS_ISA
