// The rest of the vector type, for instruction sets without masked loads and stores.
#pragma once

namespace primserve::PS_ISA {

inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <class Make>
[[gnu::always_inline]] inline Ints join_quads(Make quad) {
  return quad(0);
}

inline Ints zip_low(Ints a, Ints b) { return Ints{a[0], b[0], a[1], b[1]}; }
inline Ints zip_high(Ints a, Ints b) { return Ints{a[2], b[2], a[3], b[3]}; }

inline unsigned nonzero_lanes(Ints x) {
  return (x[0] ? 1 : 0) | (x[1] ? 2 : 0) | (x[2] ? 4 : 0) | (x[3] ? 8 : 0);
}

// The int8 kernels move groups of four bytes through these, from any address.
using AnyWord = float __attribute__((aligned(1), may_alias));

inline Vec load_partial(const AnyWord* source, int count) {
  return Vec{source[0], count > 1 ? source[1] : 0, count > 2 ? source[2] : 0, 0};
}

inline void store_partial(AnyWord* destination, Vec value, int count) {
  destination[0] = value[0];
  if (count > 1) destination[1] = value[1];
  if (count > 2) destination[2] = value[2];
}

}  // namespace primserve::PS_ISA

#include "simd/narrow.h"
