// Convolution, inner product and matmul of bytes, on the int8 tile.
#pragma once

#include "core/primitive.h"

namespace primserve {

// Each wants weights of format `any` or `byte_panels`, and channels last.
Runner plan_byte_matmul(Request& request, const Kernels& kernels);
Runner plan_byte_convolution(Request& request, const Kernels& kernels);
Runner plan_byte_inner_product(Request& request, const Kernels& kernels);

}  // namespace primserve
