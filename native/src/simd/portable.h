// Any CPU, through the compiler's own vectors: SSE2 on x86-64.
#pragma once

namespace primserve::portable {

using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));

constexpr int kVectorRegisters = 16;
// 8 accumulators leave room in 16 registers for the products that FMA would not need.
constexpr int kMr = 4;
constexpr int kTileVectors = 2;
// Without a dot product, widening int8 takes most of the registers.
constexpr int kInt8Mr = 2;

inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec sqrt(Vec x) {
  for (int lane = 0; lane < 4; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

}  // namespace primserve::portable

#include "simd/plain_dot.h"
#include "simd/plain_float16.h"
#include "simd/unmasked.h"
