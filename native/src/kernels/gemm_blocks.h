// f32 or int8 times block-quantised weights, with one tap. The blocks decide the sizes of a K
// group, so WeightKind fills those in.
#pragma once

#include "kernels/gemm.h"

namespace primserve {

struct BlockKernels {
  GemmKernel gemm;
  // Dequantises the B of a tile into dense panels for the f32 micro-kernel.
  void (*unpack)(const TileArgs& args, float* panels);
};

struct Int8BlockKernels {
  GemmKernel gemm;
  // Makes `count` blocks of its A.
  void (*quantize)(const ps_weight_blocks_t& blocks, const float* src, int64_t count, char* dst);
};

}  // namespace primserve
