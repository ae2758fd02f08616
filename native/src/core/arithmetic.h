// The binary algorithms on single numbers.
#pragma once

#include <cmath>
#include <concepts>
#include <type_traits>

#include "primserve.h"

namespace primserve {

// Only these can be post-ops.
inline bool has_vector_form(ps_alg_kind_t alg) { return alg < ps_binary_select; }

inline bool is_bitwise(ps_alg_kind_t alg) {
  return alg >= ps_binary_and && alg <= ps_binary_shift_right;
}

inline double power(double a, double b) { return std::pow(a, b); }

template <std::integral Integer>
Integer power(Integer a, Integer b) {
  if constexpr (std::is_signed_v<Integer>) {
    if (b < 0 && a != 1 && a != -1) return 0;
  }
  uint64_t result = 1, square = a;
  for (uint64_t left = b; left; left /= 2, square *= square) {
    if (left % 2) result *= square;
  }
  return Integer(result);
}

// With the sign of a.
inline double remainder_of(double a, double b) { return std::fmod(a, b); }
inline int64_t remainder_of(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }
inline uint64_t remainder_of(uint64_t a, uint64_t b) { return b == 0 ? 0 : a % b; }

template <std::integral Integer>
Integer bitwise_value(ps_alg_kind_t alg, Integer a, Integer b) {
  const bool shifts_all_out = uint64_t(b) >= 64;
  switch (alg) {
    case ps_binary_and: return a & b;
    case ps_binary_or: return a | b;
    case ps_binary_xor: return a ^ b;
    case ps_binary_shift_left: return shifts_all_out ? 0 : a << b;
    default: return shifts_all_out ? a >> 63 >> 1 : a >> b;
  }
}

// Integers wrap, as NumPy's do.
template <class Number>
Number binary_value(ps_alg_kind_t alg, Number a, Number b) {
  using Ring = std::conditional_t<std::is_integral_v<Number>, uint64_t, Number>;
  switch (alg) {
    case ps_binary_add: return Number(Ring(a) + Ring(b));
    case ps_binary_sub: return Number(Ring(a) - Ring(b));
    case ps_binary_mul: return Number(Ring(a) * Ring(b));
    case ps_binary_div:
      if (std::is_integral_v<Number> && b == 0) return 0;
      return std::is_signed_v<Number> && b == Number(-1) ? Number(-Ring(a)) : a / b;
    case ps_binary_max: return a != a || a > b ? a : b;
    case ps_binary_min: return a != a || a < b ? a : b;
    case ps_binary_pow: return Number(power(a, b));
    case ps_binary_fmod: return Number(remainder_of(a, b));
    case ps_binary_mod: {
      const Number rest = Number(remainder_of(a, b));
      return rest == 0 ? Number(std::copysign(0., b)) : (rest > 0) != (b > 0) ? rest + b : rest;
    }
    case ps_binary_ge: return a >= b;
    case ps_binary_gt: return a > b;
    case ps_binary_le: return a <= b;
    case ps_binary_lt: return a < b;
    case ps_binary_eq: return a == b;
    case ps_binary_ne: return a != b;
    default:
      if constexpr (std::is_integral_v<Number>) return bitwise_value(alg, a, b);
      return 0;
  }
}

}  // namespace primserve
