// Conversions between floats and integers.
#pragma once

#include "kernels/output.h"

namespace primserve {

struct ConvertKernels {
  // Of s8, u8 or s32. A NaN becomes the zero point.
  void (*from_integers)(const Conversion& how, const void* src, float* dst, int64_t count);
  void (*to_integers)(const Conversion& how, const float* src, void* dst, int64_t count);
  // dst = a + b, from u8 to s8 or u8. `how` has the conversions of dst, a and b.
  void (*add_int8)(const Conversion* how, const void* a, const void* b, void* dst, int64_t count);
  // The least and the greatest of the values and 0. A NaN becomes one of the two.
  void (*find_range)(const float* src, int64_t count, float* low, float* high);
  // dst[i] = table[src[i]], for a table of 256.
  void (*look_up_bytes)(const uint8_t* table, const uint8_t* src, uint8_t* dst, int64_t count);
};

}  // namespace primserve
