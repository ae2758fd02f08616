// The operations whose descriptors are not public.
#pragma once

#include "primitives/selection.h"

namespace primserve {

struct ReorderDesc {
  Desc src;
  Desc dst;
};

// Concat and sum, whose inputs are Request::sources.
struct JoinDesc {
  Desc dst;  // absent, or `any`, to let the library choose
  int axis;  // of a concat
};

std::vector<Argument> joined_arguments(const Request& request);
std::string describe_joined(const Request& request);

// Gives dst the first input's layout, unless it has one.
const Desc& resolve_joined(Request& request, const Shape& shape);

// Between two of these, arithmetic in f32 would lose digits.
inline bool is_wider_than_f32(const Desc& desc) {
  return desc.data_type != ps_f32 && size_of(desc.data_type) >= 4;
}

}  // namespace primserve
