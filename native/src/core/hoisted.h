// Takes the choice of a binary algorithm out of a loop, so that the compiler can vectorise it.
#pragma once

#include "core/arithmetic.h"

namespace primserve {

// Calls body(function), where function(a, b) is binary_value of the algorithm.
template <class Number, class Body>
void with_binary_function(ps_alg_kind_t alg, const Body& body) {
  const auto fixed = [&]<ps_alg_kind_t kAlg>() {
    body([](Number a, Number b) __attribute__((flatten)) { return binary_value(kAlg, a, b); });
  };
  switch (alg) {
    case ps_binary_add: return fixed.template operator()<ps_binary_add>();
    case ps_binary_sub: return fixed.template operator()<ps_binary_sub>();
    case ps_binary_mul: return fixed.template operator()<ps_binary_mul>();
    case ps_binary_div: return fixed.template operator()<ps_binary_div>();
    case ps_binary_max: return fixed.template operator()<ps_binary_max>();
    case ps_binary_min: return fixed.template operator()<ps_binary_min>();
    default: return body([alg](Number a, Number b) { return binary_value(alg, a, b); });
  }
}

}  // namespace primserve
