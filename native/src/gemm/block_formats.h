// The formats of block-quantised weights: their sizes, and what their words mean.
#pragma once

#include <cstdint>

#include "kernels/gemm_blocks.h"

namespace primserve {

// These throw if there is no such format.
WeightBlocks blocks_of(const ps_weight_blocks_t& plain);
WeightBlocks blocks_of(ps_ggml_type_t type);

// The weights of one block, from its words, one at a time.
void dequantize_block(const WeightBlocks& blocks, const uint32_t* words, float* weights);

}  // namespace primserve
