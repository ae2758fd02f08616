#include "kernels/entries.h"

#define PS_QUOTE(name) #name
#define PS_NAME(name) PS_QUOTE(name)

namespace primserve::PS_ISA {

constexpr Kernels PS_LEVEL::kernels = {
    .isa = PS_NAME(PS_LEVEL),
    .lanes = kLanes,
    .gemm = &gemm_kernels,
    .blocks = &blocks_kernels,
    .convert = &convert_kernels,
    .window = &window_kernels,
    .winograd = &winograd_kernels,
    .rnn = &rnn_kernels,
    .elementwise = &elementwise_kernels,
    .reduce = &reduce_kernels,
    .attention = &attention_kernels,
    .trees = &trees_kernels,
    .copy = &copy_kernels,
    .int8 = &int8_kernels,
    .int8_blocks = &int8_blocks_kernels,
    .depthwise = &depthwise_kernels,
    .normalization = &normalization_kernels,
    .sampling = &sampling_kernels,
    .int8_winograd = &int8_winograd_kernels,
    .int8_depthwise = &int8_depthwise_kernels,
};

}  // namespace primserve::PS_ISA
