// The scales and zero points of quantised arguments.
#pragma once

#include "core/primitive.h"
#include "kernels/output.h"
#include "tensor/descriptor.h"

namespace primserve {

inline bool is_8_bit(const Desc& desc) {
  return desc.data_type == ps_s8 || desc.data_type == ps_u8;
}
inline bool is_single(const Desc& desc) { return !present(desc) || element_count(desc) == 1; }

inline bool is_per_tensor(const Attributes& attr, int role) {
  const Quantization& found = attr.quantization_of(role);
  return is_single(found.scales) && is_single(found.zero_points);
}

inline const float* scales_of(const Args& args, int role) {
  static constexpr float kOne = 1;
  const float* scales = args.get(PS_ARG_SCALES + role);
  return scales ? scales : &kOne;
}

// For an argument that is quantised per tensor.
inline Conversion conversion_of(const Args& args, int role, ps_data_type_t type) {
  const uint8_t* zero = args.get<uint8_t>(PS_ARG_ZERO_POINTS + role);
  return {type, *scales_of(args, role), !zero ? 0 : type == ps_s8 ? int8_t(*zero) : *zero, false};
}

}  // namespace primserve
