// Vectors of 16-bit integers. Their products are exact on CPUs whose dot product of bytes is not.
#pragma once

#include "simd/vec.h"

namespace primserve::PS_ISA {

using Int16s = int16_t __attribute__((vector_size(sizeof(Vec))));
using Uint16s = uint16_t __attribute__((vector_size(sizeof(Vec))));
using Int8s = int8_t __attribute__((vector_size(sizeof(Vec))));
using Uint8s = uint8_t __attribute__((vector_size(sizeof(Vec))));

// Bytes 0 and 2 of each 32-bit lane, and bytes 1 and 3.
PS_INLINE Int16s even_u8(Ints x) { return Int16s(Uint16s(x) & 0xff); }
PS_INLINE Int16s odd_u8(Ints x) { return Int16s(Uint16s(x) >> 8); }
PS_INLINE Int16s even_s8(Ints x) { return Int16s(Uint16s(x) << 8) >> 8; }
PS_INLINE Int16s odd_s8(Ints x) { return Int16s(x) >> 8; }

// Adds to each sum the two products in its lane. The sums wrap.
#if defined(__AVX2__)
constexpr bool kHasInt16Dot = true;

template <class Sums>
PS_INLINE Sums dot_int16(Sums sums, Int16s a, Int16s b) {
  const Sums x = Sums(a), y = Sums(b);
#if defined(PS_DOT) && !defined(PS_EMULATE_AVX512)
  if constexpr (sizeof(Sums) == 64) {
    return Sums(_mm512_dpwssd_epi32(__m512i(sums), __m512i(x), __m512i(y)));
  } else {
    return Sums(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(x), __m256i(y)));
  }
#else
  if constexpr (sizeof(Sums) == 64) {
    return Sums(Bits(sums) + Bits(_mm512_madd_epi16(__m512i(x), __m512i(y))));
  } else {
    return Sums(Bits(sums) + Bits(_mm256_madd_epi16(__m256i(x), __m256i(y))));
  }
#endif
}
#else
constexpr bool kHasInt16Dot = false;

template <class Sums>
PS_INLINE Sums dot_int16(Sums sums, Int16s a, Int16s b) {
  const auto low = [](Int16s x) { return Ints(Bits(x) << 16) >> 16; };
  return Sums(Bits(sums) + Bits(low(a) * low(b)) + Bits((Ints(a) >> 16) * (Ints(b) >> 16)));
}
#endif

}  // namespace primserve::PS_ISA
