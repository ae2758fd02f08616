// The table of kernels, of which there is one for each instruction set.
//
// Files in this folder are compiled once per instruction set, each time in its own namespace. They
// must not use an inline function or a template from outside it, the standard library's included:
// the linker keeps one copy of those, and might hand AVX-512 code to a baseline caller.
// Strides count elements, unless they are said to be in bytes.
#pragma once

#include "primserve.h"

namespace primserve {

// Each family declares its own table in its own header, so that a change recompiles only its users.
struct Kernels {
  const char* isa;
  int lanes;
  const struct GemmKernels* gemm;
  const struct BlockKernels* blocks;
  const struct ConvertKernels* convert;
  const struct WindowKernels* window;
  const struct WinogradKernels* winograd;
  const struct RnnKernels* rnn;
  const struct ElementwiseKernels* elementwise;
  const struct ReduceKernels* reduce;
  const struct AttentionKernels* attention;
  const struct TreeKernels* trees;
  const struct CopyKernels* copy;
  const struct Int8Kernels* int8;
  const struct Int8BlockKernels* int8_blocks;
  const struct DepthwiseKernels* depthwise;
  const struct NormalizationKernels* normalization;
  const struct SamplingKernels* sampling;
  const struct Int8WinogradKernels* int8_winograd;
  const struct Int8DepthwiseKernels* int8_depthwise;
};

}  // namespace primserve
