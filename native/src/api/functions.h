// Calls the library's own functions by number, with arguments that are 64-bit words.
#pragma once

#include <array>

#include "primserve.h"

namespace primserve {

// More than any function takes.
using Words = std::array<int64_t, 32>;

// `function` is from ps_program_find_function. A float's word holds the bits of a double. Throws if
// an integer does not fit its parameter.
ps_status_t call_function(int64_t function, const Words& arguments);

}  // namespace primserve
