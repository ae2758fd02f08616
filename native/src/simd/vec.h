// The vector type that all kernels are written over. The build sets PS_ISA to an instruction set,
// whose header supplies Vec, the tile's size, fma, sqrt, min, max and partial accesses.
// For int8 it supplies `dot`, which adds to each sum the four products of a's unsigned bytes, less
// kDotOffset, and b's signed ones. With kDotSaturates, two neighbouring products must fit 16 bits,
// and `dot_pairs` and `add_pairs` are the two halves of `dot`.
// `to_bytes` rounds four vectors of numbers below 2^31, adds a zero point and saturates to u8.
// `load_float16` and `store_float16` convert IEEE 754's binary16, rounding to nearest even.
// `join_quads` makes a vector of the four lanes that a function gives for each of its quads, and
// `zip_low` and `zip_high` interleave the first or the last two lanes of two vectors' quads.
// Arithmetic, comparisons and ?: are the compiler's. On NaN, min and max give their second operand.
#pragma once

#include <stdint.h>

#include PS_ISA_HEADER

// Loops over accumulators must unroll, or the accumulators end up in memory.
#define PS_UNROLL _Pragma("GCC unroll 16")
#define PS_INLINE [[gnu::always_inline]] inline

namespace primserve::PS_ISA {

using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));

using Quad = int32_t __attribute__((vector_size(16)));

using Doubles = double __attribute__((vector_size(2 * sizeof(Vec))));

constexpr int kLanes = sizeof(Vec) / sizeof(float);
constexpr int kNr = kTileVectors * kLanes;
constexpr float kInfinity = __builtin_inff();

PS_INLINE Vec splat(float value) { return value - Vec{}; }

PS_INLINE Vec load(const float* source) {
  Vec value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

// bf16 is the upper half of an f32.
PS_INLINE Vec load(const uint16_t* source) { return Vec(Bits(load_halves(source)) << 16); }

PS_INLINE void store(float* destination, Vec value) {
  __builtin_memcpy(destination, &value, sizeof value);
}

// These touch `count` floats and no more. The other lanes load as zero.
PS_INLINE Vec load(const float* source, int count) {
  return __builtin_expect(count >= kLanes, 1) ? load(source) : load_partial(source, count);
}

PS_INLINE void store(float* destination, Vec value, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(destination, value);
  store_partial(destination, value, count);
}

// The lanes from `count` on become `filler`.
PS_INLINE Vec keep_first(int count, Vec value, float filler) {
  if (count >= kLanes) return value;
  Ints lanes = {};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < count ? value : splat(filler);
}

// Combines all lanes, and leaves the result in each.
template <class Combine>
PS_INLINE Vec across_lanes(Vec value, Combine combine) {
  PS_UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Vec partner = {};
    PS_UNROLL for (int lane = 0; lane < kLanes; ++lane) partner[lane] = value[lane ^ distance];
    value = combine(value, partner);
  }
  return value;
}

// Calls body(index, lanes) for each vector of a row of `count` floats.
template <class Body>
PS_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, kLanes);
  if (index < count) body(index, int(count - index));
}

}  // namespace primserve::PS_ISA
