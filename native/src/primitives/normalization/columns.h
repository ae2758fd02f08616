// Layer normalisation whose axis is not the innermost in memory. That is instance normalisation of
// an image with its channels last.
#pragma once

#include "primitives/normalization/normalization.h"

namespace primserve {

Runner plan_column_norm(Request& request, const Kernels& kernels, const Normalization& n);

}  // namespace primserve
