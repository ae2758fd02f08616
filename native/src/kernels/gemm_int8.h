// The kernels that multiply integers, which an extension of an instruction set speeds up.
#pragma once

#include "kernels/gemm.h"

namespace primserve {

// The most rows of the output that one call of an int8 kernel computes.
constexpr int kMaxInt8Rows = 128;

struct Int8Kernels {
  // u8 times s8 in the format byte_panels, with one tap. It also takes more rows than its `mr`, and
  // is quickest on a multiple of that.
  GemmKernel gemm;
};

}  // namespace primserve
