// 64-bit Arm.
#pragma once

#include <arm_neon.h>

namespace primserve::neon {

using Vec = float __attribute__((vector_size(16)));

// 24 accumulators, 4 weights and a broadcast take 29 of 32 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec sqrt(Vec x) { return vsqrtq_f32(x); }

}  // namespace primserve::neon

#include "simd/unmasked.h"
