// x86-64 with AVX2 and FMA.
#pragma once

#include <immintrin.h>

namespace primserve::avx2 {

using Vec = float __attribute__((vector_size(32)));

// 12 accumulators, 2 weights and a broadcast take 15 of 16 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;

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

}  // namespace primserve::avx2
