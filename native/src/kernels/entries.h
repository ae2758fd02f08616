// This instruction set's definitions of the table's entries.
#pragma once

#include "kernels/kernels.h"
#include "simd/vec.h"

namespace primserve::PS_ISA {

// clang-format off
#define PS_SLOTS(X) \
  X(unpack_blocks) X(walk_trees) \
  X(gemv) X(from_integers) X(to_integers) X(add_int8) X(spin) X(winograd_input) \
  X(winograd_is_safe) X(winograd_weights) X(winograd_output) X(cells_forward) X(cells_backward) \
  X(depthwise) X(weighted_taps) X(pool_max) X(pool_sum) X(pool_winners) X(eltwise) \
  X(eltwise_backward) X(binary) X(standardize) X(reduce) X(softmax) X(softmax_backward) \
  X(online_softmax) X(scale_rows) X(transpose)
// clang-format on

// Declares a function with the signature of its slot.
#define PS_DECLARE(name) __typeof__(*Kernels{}.name) name;
PS_SLOTS(PS_DECLARE)

void gemm_f32(const TileArgs& args);
void gemm_bf16(const TileArgs& args);
void gemm_blocks(const TileArgs& args);

// The build names these after the instruction set or the extension that it is compiling.
void PS_INSTALL(Kernels& table);
void PS_INSTALL_INT8(Kernels& table);
void PS_INSTALL_BLOCKS(Kernels& table);

}  // namespace primserve::PS_ISA
