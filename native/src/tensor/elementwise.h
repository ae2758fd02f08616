// Broadcasting binary operations on tensors of any strides and types.
#pragma once

#include "core/primitive.h"
#include "tensor/descriptor.h"

namespace primserve {

// Without an algorithm and a second source, it is a copy.
Runner plan_binary(Request& request, const Kernels& kernels, const ps_binary_desc_t& op);

}  // namespace primserve
