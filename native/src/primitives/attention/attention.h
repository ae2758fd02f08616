// Attention that reads heads by stride, and keeps its scores in the cache.
#pragma once

#include "primitives/selection.h"

namespace primserve {

Runner plan_attention(Request& request, const Kernels& kernels);

}  // namespace primserve
