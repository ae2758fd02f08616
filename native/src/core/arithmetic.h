// The binary algorithms on single numbers.
#pragma once

#include <type_traits>

#include "primserve.h"

namespace primserve {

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
      return b == -1 ? Number(-Ring(a)) : a / b;
    case ps_binary_max: return a != a || a > b ? a : b;
    case ps_binary_min: return a != a || a < b ? a : b;
    case ps_binary_ge: return a >= b;
    case ps_binary_gt: return a > b;
    case ps_binary_le: return a <= b;
    case ps_binary_lt: return a < b;
    case ps_binary_eq: return a == b;
    default: return a != b;
  }
}

}  // namespace primserve
