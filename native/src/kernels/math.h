// Elementary functions on vectors, good to a few units in the last place. NaN goes through all.
#pragma once

#include "simd/vec.h"

namespace primserve::PS_ISA {

constexpr uint32_t kSignBit = 0x80000000;

PS_INLINE Vec abs(Vec x) { return Vec(Bits(x) & ~kSignBit); }
PS_INLINE Vec with_sign_of(Vec sign, Vec x) { return Vec(Bits(abs(x)) | (Bits(sign) & kSignBit)); }
PS_INLINE Vec clamp(Vec x, float low, float high) { return min(splat(high), max(splat(low), x)); }

// NaN in either operand gives NaN.
PS_INLINE Vec maximum(Vec a, Vec b) { return a != a ? a : max(a, b); }
PS_INLINE Vec minimum(Vec a, Vec b) { return a != a ? a : min(a, b); }

// Coefficients come lowest power first.
template <class... Higher>
PS_INLINE Vec polynomial(Vec x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, higher...), x, splat(constant));
  }
}

PS_INLINE Vec round(Vec x) {
  // From 2^23 on, floats have no fraction, so adding that rounds one away.
  return abs(x) < 0x1p23f ? with_sign_of(x, abs(x) + 0x1p23f - 0x1p23f) : x;
}

PS_INLINE Vec floor(Vec x) { return round(x) > x ? round(x) - 1.f : round(x); }

template <bool kIsCosine>
PS_INLINE Vec sinusoid(Vec x) {
  constexpr double kPi = 3.141592653589793, kMagic = 0x1.8p52;
  // In double, taking off whole half turns leaves every digit of a float up to this size.
  const Vec near = abs(x) < 0x1p24f ? x : Vec{};
  const Doubles angle = __builtin_convertvector(near, Doubles) + (kIsCosine ? kPi / 2 : 0);
  const Doubles turns = angle * (1 / kPi) + kMagic - kMagic;
  const Vec r = __builtin_convertvector(angle - turns * kPi, Vec);
  const Vec sine = r * polynomial(r * r, 1.f, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f,
                                  -1 / 39916800.f, 1 / 6227020800.f);
  Vec y = Vec(Bits(sine) ^ Bits(__builtin_convertvector(turns, Ints)) << 31);
  if (!nonzero_lanes(near != x)) return y;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (near[lane] != x[lane])
      y[lane] = kIsCosine ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
  }
  return y;
}

// ln 2 in two parts. The first has few bits, so that its small multiples are exact.
constexpr float kLn2High = 0.693359375f;
constexpr float kLn2Low = -2.12194440e-4f;

// e^x = 2^n (1 + excess), with the excess from Taylor's series on |x - n ln 2| <= 0.35.
struct Exponential {
  PS_INLINE explicit Exponential(Vec x) {
    // The sum's low bits are the nearest integer.
    const Vec magic = splat(0x1.8p23f), shifted = fma(x, splat(1.44269504f), magic);
    const Vec whole = shifted - magic;
    const Vec r = fma(whole, splat(-kLn2Low), fma(whole, splat(-kLn2High), x));
    n = Bits(shifted) - Bits(magic);
    excess = r * polynomial(r, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  }
  Bits n;
  Vec excess;
};

// 2^n for n in [-126, 127], and 0 for -127.
PS_INLINE Vec power_of_two(Bits n) { return Vec((n + 127) << 23); }

// For x up to 88. Results below the smallest normal float are 0.
PS_INLINE Vec bounded_exp(Vec x) {
  const Exponential e(max(splat(-88.f), x));
  const Vec scale = power_of_two(e.n);
  return fma(e.excess, scale, scale);
}

// As bounded_exp in two thirds of the time, for x up to 0. The relative error is 2e-7 plus 1.4e-8
// times |x|, so it grows only where a softmax's weights no longer count.
PS_INLINE Vec softmax_exp(Vec x) {
  // The sum's low bits are the exponent of 2^n, for the integer n nearest to x / ln 2.
  const Vec near = max(splat(-88.f), x), log2_e = splat(1.44269504f);
  const Vec magic = splat(0x1.8p23f + 127), shifted = fma(near, log2_e, magic);
  const Vec r = fma(near, log2_e, magic - shifted);
  // Our minimax fit of 2^r on [-1/2, 1/2].
  return Vec(Bits(shifted) << 23) * polynomial(r, 1.f, 0.693147004f, 0.240222424f, 0.0555073358f,
                                               0.00967151299f, 0.00132647296f);
}

PS_INLINE Vec exp(Vec x) {
  // Two factors, since 2^128 is not a float.
  const Exponential e(clamp(x, -100.f, 100.f));
  const Bits half = Bits(Ints(e.n) >> 1);
  return (e.excess + 1.f) * power_of_two(half) * power_of_two(e.n - half);
}

// e^x - 1, for x up to 88.
PS_INLINE Vec expm1(Vec x) {
  const Exponential e(max(splat(-80.f), x));
  const Vec scale = power_of_two(e.n);
  return fma(e.excess, scale, scale - 1.f);
}

// ln((1 + s) / (1 - s)) by its series, for |s| <= 1/3.
PS_INLINE Vec log_ratio(Vec s) {
  return s * polynomial(s * s, 2.f, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f, 2 / 11.f, 2 / 13.f);
}

PS_INLINE Vec log(Vec x) {
  // x = 2^n m, with m between the square roots of 1/2 and 2.
  const Ints n = Ints(Bits(x) - Bits(splat(0.70710678f))) >> 23;
  const Vec m = Vec(Bits(x) - (Bits(n) << 23)), whole = __builtin_convertvector(n, Vec);
  const Vec y =
      fma(whole, splat(kLn2High), fma(whole, splat(kLn2Low), log_ratio((m - 1.f) / (m + 1.f))));
  const Vec special = x == 0.f ? splat(-kInfinity) : x > 0.f ? x : splat(__builtin_nanf(""));
  return (x > 0.f) & (x < kInfinity) ? y : special;
}

// e^x - 1, for any x. From 20 on, the 1 is below the last place.
PS_INLINE Vec unbounded_expm1(Vec x) {
  return x > 20.f ? exp(x) : with_sign_of(x, expm1(min(splat(20), x)));
}

PS_INLINE Vec log1p(Vec x) {
  // Further from 0, the rounding of 1 + x moves its logarithm by less than two places.
  return abs(x) < 0.5f ? log_ratio(x / (x + 2.f)) : log(x + 1.f);
}

PS_INLINE Vec atan(Vec x) {
  constexpr float kQuarterPi = 0.785398163f, kTanEighthPi = 0.414213562f;
  // Taking off the nearest multiple of pi / 4 leaves at most tan(pi / 8) for Gregory's series.
  const Vec a = abs(x), one = splat(1);
  const auto is_small = a <= kTanEighthPi, is_large = a > 1 / kTanEighthPi;
  const Vec t = (is_small   ? a
                 : is_large ? -one
                            : a - 1.f) /
                (is_small   ? one
                 : is_large ? a
                            : a + 1.f);
  const Vec rest = polynomial(t * t, 1.f, -1 / 3.f, 1 / 5.f, -1 / 7.f, 1 / 9.f, -1 / 11.f, 1 / 13.f,
                              -1 / 15.f, 1 / 17.f);
  return with_sign_of(x, fma(t, rest,
                             (is_small   ? Vec{}
                              : is_large ? one + one
                                         : one) *
                                 kQuarterPi));
}

PS_INLINE Vec tanh(Vec x) {
  const Vec e = expm1(clamp(x, -10.f, 10.f) * 2.f);
  return e / (e + 2.f);
}

// 1 + e^x, and infinity from 88.4 on. Gated activations divide by it, and are a large part of
// mobile networks, so it takes as few operations as it can.
PS_INLINE Vec one_plus_exp(Vec x) {
  x = clamp(x, -87.f, 89.f);
  // As in Exponential, but the sum's low bits are already the exponent of 2^n.
  const Vec magic = splat(0x1.8p23f + 127), shifted = fma(x, splat(1.44269504f), magic);
  const Vec whole = shifted - magic;
  const Vec r = fma(whole, splat(-kLn2Low), fma(whole, splat(-kLn2High), x));
  // Our minimax fit of e^r, within 5e-9 of it.
  const Vec rest = polynomial(r, 1.f, 1.f, 0.49999994f, 0.166665196f, 0.0416683927f, 0.00836878084f,
                              0.00138144672f);
  return fma(rest, Vec(Bits(shifted) << 23), splat(1));
}

PS_INLINE Vec logistic(Vec x) { return 1.f / one_plus_exp(-x); }

// logistic(x) (1 - logistic(x)), without the cancellation.
PS_INLINE Vec logistic_slope(Vec x) {
  const Vec e = bounded_exp(-abs(x));
  return e / ((e + 1.f) * (e + 1.f));
}

PS_INLINE Vec softplus(Vec x) {
  const Vec e = bounded_exp(-abs(x));
  return max(Vec{}, x) + log_ratio(e / (e + 2.f));
}

// The normal distribution function less 1/2, within 2.1e-7: our minimax fit on [0, 5.6], beyond
// which it is 1/2 to the last bit.
PS_INLINE Vec centred_normal_cdf(Vec x) {
  const Vec near = clamp(x, -5.6f, 5.6f), t = near * near;
  const Vec p = polynomial(t, 0.398942262f, 0.0339292735f, 0.00467736647f, 0.000168931889f,
                           6.28980843e-06f, 2.22973089e-08f);
  const Vec q = polynomial(t, 1.f, 0.251714408f, 0.0286777001f, 0.00188550679f, 7.33451088e-05f,
                           1.17965612e-06f);
  return near * p / q;
}

PS_INLINE Vec erf(Vec x) { return clamp(centred_normal_cdf(x * 1.41421356f) * 2.f, -1.f, 1.f); }

PS_INLINE Vec gelu(Vec x) {
  // Left alone, a large negative x would multiply the fit's error.
  return x < -5.6f ? Vec{} : x * (centred_normal_cdf(x) + 0.5f);
}

}  // namespace primserve::PS_ISA
