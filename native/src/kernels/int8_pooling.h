// The window kernels for a run whose epilogue is quantised.
#pragma once

#include "kernels/window.h"

namespace primserve::PS_ISA {

void pool_max_int8(const WindowRun& run);
void pool_sum_int8(const WindowRun& run);

}  // namespace primserve::PS_ISA
