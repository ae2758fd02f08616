// Integers that order as floats do. They compare exactly even while denormals count as zero.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace primserve {

// Both zeros have the key 0, and every NaN has the key after infinity's. An integer is its own key.
template <class T>
auto ordered_key(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    using Key = std::conditional_t<sizeof(T) == sizeof(int32_t), int32_t, int64_t>;
    constexpr Key kInfinity = std::bit_cast<Key>(std::numeric_limits<T>::infinity());
    const Key bits = std::bit_cast<Key>(value), magnitude = bits & std::numeric_limits<Key>::max();
    return magnitude > kInfinity ? kInfinity + 1 : bits < 0 ? -magnitude : magnitude;
  } else {
    return value;
  }
}

}  // namespace primserve
