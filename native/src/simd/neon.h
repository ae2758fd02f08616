// 64-bit Arm.
#pragma once

#include <arm_neon.h>

#define PS_FMA_BY_LANE

namespace primserve::neon {

using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));

constexpr int kVectorRegisters = 32;
// 24 accumulators, a vector of each row of A and one of B take 31 of 32 registers.
constexpr int kMr = 6;
constexpr int kTileVectors = 4;
constexpr int kInt8Mr = 6;

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec sqrt(Vec x) { return vsqrtq_f32(x); }

inline Vec load_float16(const uint16_t* source) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

inline void store_float16(uint16_t* destination, Vec value) {
  vst1_u16(destination, vreinterpret_u16_f16(vcvt_f16_f32(value)));
}

#if defined(PS_DOT)
constexpr bool kDotSaturates = false;
// The instruction wants both sides signed.
constexpr int kDotOffset = 128;

static inline Ints dot(Ints sums, Ints a, Ints b) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(a) ^ int8_t{-128}, int8x16_t(b)));
}
#endif

}  // namespace primserve::neon

#if !defined(PS_DOT)
#include "simd/plain_dot.h"
#endif
#include "simd/unmasked.h"
