// Depthwise convolution and pooling of bytes, on the window kernels.
#pragma once

#include "core/primitive.h"

namespace primserve {

Runner plan_byte_depthwise(Request& request, const Kernels& kernels);
Runner plan_byte_pooling(Request& request, const Kernels& kernels);

}  // namespace primserve
