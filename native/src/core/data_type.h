// Element types: their C++ counterparts, and conversion between them.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/narrow_float.h"

namespace primserve {

using Desc = ps_memory_desc_t;

// Unlike `bool`, it may hold any byte that a caller's buffer does.
enum class Boolean : uint8_t {};

inline const std::vector<ps_data_type_t> kAllTypes = {
    ps_f32, ps_f64, ps_s32, ps_s16, ps_s8, ps_u8, ps_s64, ps_u16, ps_u32, ps_u64, ps_boolean};

// Primitives that only move values take the narrow floats too.
inline const std::vector<ps_data_type_t> kStoredTypes = [] {
  std::vector<ps_data_type_t> types = kAllTypes;
  types.insert(types.begin() + 1, {ps_bf16, ps_f16});
  return types;
}();

inline bool is_narrow_float(ps_data_type_t type) { return type == ps_bf16 || type == ps_f16; }
inline bool is_float(ps_data_type_t type) {
  return type == ps_f32 || type == ps_f64 || is_narrow_float(type);
}

// Calls `body` with a value of the C++ type that stores `type`.
template <class Body>
auto with_type(ps_data_type_t type, Body body) {
  switch (type) {
    case ps_f32: return body(float{});
    case ps_f64: return body(double{});
    case ps_bf16: return body(BFloat16{});
    case ps_f16: return body(Float16{});
    case ps_s32: return body(int32_t{});
    case ps_s16: return body(int16_t{});
    case ps_s8: return body(int8_t{});
    case ps_u8: return body(uint8_t{});
    case ps_s64: return body(int64_t{});
    case ps_u16: return body(uint16_t{});
    case ps_u32: return body(uint32_t{});
    case ps_u64: return body(uint64_t{});
    case ps_boolean: return body(Boolean{});
    default: fail(ps_invalid_arguments, "unknown data type ", int(type));
  }
}

// Calls `body` with one of three C++ types: the one that holds every value of `type` exactly.
template <class Body>
auto with_number(ps_data_type_t type, Body body) {
  return is_float(type) ? body(double{}) : type == ps_u64 ? body(uint64_t{}) : body(int64_t{});
}

inline int64_t size_of(ps_data_type_t type) {
  return with_type(type, [](auto value) { return int64_t{sizeof value}; });
}

// To an integer: rounds to nearest even and saturates; NaN gives 0. To a boolean: value != 0.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_class_v<From>) {
    return convert<To>(float(value));
  } else if constexpr (std::is_class_v<To>) {
    return To(convert<float>(value));
  } else if constexpr (std::is_same_v<From, Boolean>) {
    return To(value != Boolean{});
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return Boolean(value != 0);
  } else if constexpr (std::is_floating_point_v<To>) {
    return To(value);
  } else {
    constexpr To lowest = std::numeric_limits<To>::min(), highest = std::numeric_limits<To>::max();
    if constexpr (std::is_integral_v<From>) {
      return std::in_range<To>(value) ? To(value) : value > 0 ? highest : lowest;
    } else {
      const double whole = value == value ? std::nearbyint(double(value)) : 0;
      return whole <= double(lowest) ? lowest : whole >= double(highest) ? highest : To(whole);
    }
  }
}

}  // namespace primserve
