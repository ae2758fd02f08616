// The files that PRIMSERVE_JIT_DUMP and ps_set_jit_dump ask for.
#pragma once

#include "core/primitive.h"

namespace primserve {

// Writes the machine code of the operation's main kernel, if that is asked for. A reference has
// none.
void dump_kernel(const Operation& operation);

}  // namespace primserve
