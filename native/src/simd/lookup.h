// Looking up bytes in a table of 256, on instruction sets that can shuffle bytes.
#pragma once

#include "simd/int16.h"

namespace primserve::PS_ISA {

#if defined(__AVX2__)
constexpr bool kShufflesBytes = true;

// The entries of a table of 16, at indices below 16.
template <class V>
PS_INLINE V shuffle_bytes(const uint8_t* table, V indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  if constexpr (sizeof(V) == 64) {
    return V(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), __m512i(indices)));
  } else {
    return V(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(indices)));
  }
}
#else
constexpr bool kShufflesBytes = false;

template <class V>
PS_INLINE V shuffle_bytes(const uint8_t* table, V indices) {
  for (unsigned i = 0; i < sizeof indices; ++i) indices[i] = table[indices[i]];
  return indices;
}
#endif

// Each of an index's bits from `Bit` down chooses between two halves of the table.
template <int Bit = 7>
PS_INLINE Uint8s look_up(const uint8_t* table, Uint8s indices) {
  using Int8s = int8_t __attribute__((vector_size(sizeof(Vec))));
  if constexpr (Bit == 3) {
    return shuffle_bytes(table, indices & 15);
  } else {
    const Uint8s low = look_up<Bit - 1>(table, indices),
                 high = look_up<Bit - 1>(table + (1 << Bit), indices);
    return Int8s(Uint16s(indices) << (7 - Bit)) < 0 ? high : low;
  }
}

}  // namespace primserve::PS_ISA
