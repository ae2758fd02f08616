// x86-64 with AVX-512F and BW. Tests on other CPUs build it against SIMDe.
#pragma once

#if defined(PS_EMULATE_AVX512)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#else
// GCC 12 warns about the undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace primserve::avx512 {

using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));

constexpr int kVectorRegisters = 32;
// Each row takes a pointer, and more than 8 of those would spill from the general registers.
constexpr int kMr = 8;
constexpr int kTileVectors = 2;
constexpr int kInt8Mr = 8;

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec sqrt(Vec x) { return _mm512_sqrt_ps(x); }
inline Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }

inline unsigned short first_lanes(int count) {
  return static_cast<unsigned short>((1 << count) - 1);
}

#if defined(PS_EMULATE_AVX512)
// SIMDe's masked accesses touch the whole vector, which the real ones do not.
inline Vec load_partial(const float* source, int count) {
  Vec whole = {};
  __builtin_memcpy(&whole, source, count * sizeof(float));
  return _mm512_maskz_loadu_ps(first_lanes(count), &whole);
}

inline void store_partial(float* destination, Vec value, int count) {
  Vec whole = {};
  _mm512_mask_storeu_ps(&whole, first_lanes(count), value);
  __builtin_memcpy(destination, &whole, count * sizeof(float));
}
#else
inline Vec load_partial(const float* source, int count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), source);
}

inline void store_partial(float* destination, Vec value, int count) {
  _mm512_mask_storeu_ps(destination, first_lanes(count), value);
}

inline Ints load_bytes(const uint8_t* source) {
  return Ints(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
}

inline Ints load_halves(const uint16_t* source) {
  return Ints(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(source))));
}

inline Vec load_float16(const uint16_t* source) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
}

inline void store_float16(uint16_t* destination, Vec value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(destination),
                      _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints to_bytes(Vec a, Vec b, Vec c, Vec d, int zero) {
  const auto halves = [=](Vec x, Vec y) {
    return _mm512_adds_epi16(_mm512_packs_epi32(_mm512_cvtps_epi32(x), _mm512_cvtps_epi32(y)),
                             _mm512_set1_epi16(int16_t(zero)));
  };
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const __m512i mixed = _mm512_packus_epi16(halves(a, b), halves(c, d));
  return Ints(_mm512_permutexvar_epi32(__m512i(order), mixed));
}
#endif

template <class Make>
[[gnu::always_inline]] inline Ints join_quads(Make quad) {
  __m512i whole = _mm512_castsi128_si512(__m128i(quad(0)));
  whole = _mm512_inserti32x4(whole, __m128i(quad(1)), 1);
  whole = _mm512_inserti32x4(whole, __m128i(quad(2)), 2);
  return Ints(_mm512_inserti32x4(whole, __m128i(quad(3)), 3));
}

inline Ints zip_low(Ints a, Ints b) { return Ints(_mm512_unpacklo_epi32(__m512i(a), __m512i(b))); }
inline Ints zip_high(Ints a, Ints b) { return Ints(_mm512_unpackhi_epi32(__m512i(a), __m512i(b))); }

inline unsigned nonzero_lanes(Ints x) { return _mm512_test_epi32_mask(__m512i(x), __m512i(x)); }

constexpr int kDotOffset = 0;

#if defined(PS_DOT)
constexpr bool kDotSaturates = false;

static inline Ints dot(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
#else
constexpr bool kDotSaturates = true;

using Pairs = int16_t __attribute__((vector_size(sizeof(Vec))));

static inline Pairs dot_pairs(Ints a, Ints b) {
  return Pairs(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}

static inline Ints add_pairs(Pairs pairs) {
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}

static inline Ints dot(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_add_epi32(__m512i(sums), __m512i(add_pairs(dot_pairs(a, b)))));
}
#endif

}  // namespace primserve::avx512

#if defined(PS_EMULATE_AVX512)
#include "simd/narrow.h"
#include "simd/plain_float16.h"
#endif
