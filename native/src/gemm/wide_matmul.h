// Matmul of f64, s64 or u64, whose sums have that type. No micro-kernel takes them.
#pragma once

#include "core/primitive.h"

namespace primserve {

// Whether src, weights and dst share one of those types, with no bias and no attributes.
bool is_wide_matmul(const Request& request);

// Declines any other matmul, and weights or a dst whose rows are not contiguous.
Runner plan_wide_matmul(Request& request, const Kernels& kernels);

}  // namespace primserve
