// The kernels that multiply integers, which an extension of an instruction set speeds up.
#pragma once

#include "kernels/gemm.h"

namespace primserve {

struct Int8Kernels {
  GemmKernel gemm;  // u8 times s8 in the format byte_panels, with one tap
};

}  // namespace primserve
