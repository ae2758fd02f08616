// x86-64 with AVX2, FMA and F16C.
#pragma once

#if defined(PS_DOT) && defined(PS_EMULATE_AVX512)
#include <simde/x86/avx512/dpbusd.h>
#endif
#include <immintrin.h>

namespace primserve::avx2 {

using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));

constexpr int kVectorRegisters = 16;
// 12 accumulators, 2 weights and a broadcast take 15 of 16 registers.
constexpr int kMr = 6;
constexpr int kTileVectors = 2;
// int8 also needs registers for the 16-bit products, and for the ones that widen them.
constexpr int kInt8Mr = 4;

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec sqrt(Vec x) { return _mm256_sqrt_ps(x); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }

inline __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

inline Vec load_partial(const float* source, int count) {
  return _mm256_maskload_ps(source, first_lanes(count));
}

inline void store_partial(float* destination, Vec value, int count) {
  _mm256_maskstore_ps(destination, first_lanes(count), value);
}

inline Ints load_bytes(const uint8_t* source) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
}

inline Ints load_halves(const uint16_t* source) {
  return Ints(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
}

inline Vec load_float16(const uint16_t* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

inline void store_float16(uint16_t* destination, Vec value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(destination),
                   _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints to_bytes(Vec a, Vec b, Vec c, Vec d, int zero) {
  const auto halves = [=](Vec x, Vec y) {
    return _mm256_adds_epi16(_mm256_packs_epi32(_mm256_cvtps_epi32(x), _mm256_cvtps_epi32(y)),
                             _mm256_set1_epi16(int16_t(zero)));
  };
  const __m256i mixed = _mm256_packus_epi16(halves(a, b), halves(c, d));
  return Ints(_mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

template <class Make>
[[gnu::always_inline]] inline Ints join_quads(Make quad) {
  return Ints(_mm256_set_m128i(__m128i(quad(1)), __m128i(quad(0))));
}

inline Ints zip_low(Ints a, Ints b) { return Ints(_mm256_unpacklo_epi32(__m256i(a), __m256i(b))); }
inline Ints zip_high(Ints a, Ints b) { return Ints(_mm256_unpackhi_epi32(__m256i(a), __m256i(b))); }

inline unsigned nonzero_lanes(Ints x) { return _mm256_movemask_ps(__m256(x != 0)); }

constexpr int kDotOffset = 0;

#if defined(PS_DOT)
constexpr bool kDotSaturates = false;

static inline Ints dot(Ints sums, Ints a, Ints b) {
#if defined(PS_EMULATE_AVX512)
  return Ints(simde_mm256_dpbusd_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#else
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#endif
}
#else
constexpr bool kDotSaturates = true;

using Pairs = int16_t __attribute__((vector_size(sizeof(Vec))));

static inline Pairs dot_pairs(Ints a, Ints b) {
  return Pairs(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}

static inline Ints add_pairs(Pairs pairs) {
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
}

static inline Ints dot(Ints sums, Ints a, Ints b) {
  return Ints(_mm256_add_epi32(__m256i(sums), __m256i(add_pairs(dot_pairs(a, b)))));
}
#endif

}  // namespace primserve::avx2
