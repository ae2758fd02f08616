// f32 or int8 times block-quantised weights, with one tap. The blocks decide the sizes of a K
// group, so WeightKind fills those in.
#pragma once

#include "kernels/gemm.h"

namespace primserve {

// A block holds a multiple of this many weights.
constexpr int kBlockUnit = 16;
// A step of the source in int8 takes this much more than its values.
constexpr int kSourceHeaderBytes = 12;

struct BlockKernels {
  GemmKernel gemm;
  // Dequantises the B of a tile into dense panels for the f32 micro-kernel.
  void (*unpack)(const TileArgs& args, float* panels);
};

struct Int8BlockKernels {
  GemmKernel gemm;
  // Makes its A from `count` values, which are whole blocks of the source.
  void (*quantize)(const WeightBlocks& blocks, const float* src, int64_t count, char* dst);
};

}  // namespace primserve
