// Broadcasting binary operations on tensors of any strides and types.
#pragma once

#include "core/primitive.h"

namespace primserve {

Runner plan_binary(Request& request, const Kernels& kernels);

}  // namespace primserve
