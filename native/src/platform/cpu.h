// The instruction sets of this CPU.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace primserve {

// The kernel tables that this CPU can run under PRIMSERVE_MAX_ISA, best first.
const std::vector<Kernels>& usable_kernels();

}  // namespace primserve
