// This instruction set's definitions of the table's entries.
#pragma once

#include "kernels/kernels.h"
#include "simd/vec.h"

namespace primserve::PS_ISA {

// Declares a function with the signature of its slot.
#define PS_ENTRY(name) __typeof__(*Kernels{}.name) name

PS_ENTRY(gemv);
PS_ENTRY(from_integers);
PS_ENTRY(to_integers);
PS_ENTRY(add_int8);
PS_ENTRY(spin);
PS_ENTRY(winograd_input);
PS_ENTRY(winograd_is_safe);
PS_ENTRY(winograd_weights);
PS_ENTRY(winograd_output);
PS_ENTRY(cells_forward);
PS_ENTRY(cells_backward);
PS_ENTRY(depthwise);
PS_ENTRY(weighted_taps);
PS_ENTRY(pool_max);
PS_ENTRY(pool_sum);
PS_ENTRY(pool_winners);
PS_ENTRY(eltwise);
PS_ENTRY(eltwise_backward);
PS_ENTRY(binary);
PS_ENTRY(standardize);
PS_ENTRY(reduce);
PS_ENTRY(softmax);
PS_ENTRY(softmax_backward);
PS_ENTRY(transpose);

#undef PS_ENTRY

void gemm_f32(const TileArgs& args);
void gemm_bf16(const TileArgs& args);

// The build names these after the instruction set or the extension that it is compiling.
void PS_INSTALL(Kernels& table);
void PS_INSTALL_INT8(Kernels& table);

}  // namespace primserve::PS_ISA
