// Element types: their C++ counterparts, and conversion between them.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>
#include <vector>

#include "core/error.h"
#include "core/narrow_float.h"

namespace primserve {

using Desc = ps_memory_desc_t;

// Unlike `bool`, it may hold any byte that a caller's buffer does.
enum class Boolean : uint8_t {};

inline const std::vector<ps_data_type_t> kAllTypes = {ps_f32, ps_s32, ps_s16,    ps_s8,
                                                      ps_u8,  ps_s64, ps_boolean};

// Primitives that only move values take the narrow floats too.
inline const std::vector<ps_data_type_t> kStoredTypes = {ps_f32, ps_bf16, ps_f16, ps_s32,    ps_s16,
                                                         ps_s8,  ps_u8,   ps_s64, ps_boolean};

inline bool is_narrow_float(ps_data_type_t type) { return type == ps_bf16 || type == ps_f16; }
inline bool is_float(ps_data_type_t type) { return type == ps_f32 || is_narrow_float(type); }

// Calls `body` with a value of the C++ type that stores `type`.
template <class Body>
auto with_type(ps_data_type_t type, Body body) {
  switch (type) {
    case ps_f32: return body(float{});
    case ps_bf16: return body(BFloat16{});
    case ps_f16: return body(Float16{});
    case ps_s32: return body(int32_t{});
    case ps_s16: return body(int16_t{});
    case ps_s8: return body(int8_t{});
    case ps_u8: return body(uint8_t{});
    case ps_s64: return body(int64_t{});
    case ps_boolean: return body(Boolean{});
    default: fail(ps_invalid_arguments, "unknown data type ", int(type));
  }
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
    using Wide = std::conditional_t<std::is_integral_v<From>, int64_t, double>;
    Wide wide = value;
    if constexpr (std::is_floating_point_v<From>) wide = value == value ? std::nearbyint(wide) : 0;
    return wide <= Wide(lowest) ? lowest : wide >= Wide(highest) ? highest : To(wide);
  }
}

}  // namespace primserve
