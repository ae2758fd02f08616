// This instruction set's definitions of the families' tables.
#pragma once

#include "kernels/kernels.h"
#include "simd/vec.h"

namespace primserve::PS_ISA {

extern const GemmKernels gemm_kernels;
extern const BlockKernels blocks_kernels;
extern const ConvertKernels convert_kernels;
extern const WindowKernels window_kernels;
extern const WinogradKernels winograd_kernels;
extern const RnnKernels rnn_kernels;
extern const ElementwiseKernels elementwise_kernels;
extern const ReduceKernels reduce_kernels;
extern const AttentionKernels attention_kernels;
extern const TreeKernels trees_kernels;
extern const CopyKernels copy_kernels;
extern const DepthwiseKernels depthwise_kernels;
extern const NormalizationKernels normalization_kernels;
extern const SamplingKernels sampling_kernels;

// These are compiled again for each extension of the instruction set.
namespace PS_LEVEL {
extern const Int8Kernels int8_kernels;
extern const Int8BlockKernels int8_blocks_kernels;
extern const Int8WinogradKernels int8_winograd_kernels;
extern const Int8DepthwiseKernels int8_depthwise_kernels;
extern const Kernels kernels;
}  // namespace PS_LEVEL

}  // namespace primserve::PS_ISA
