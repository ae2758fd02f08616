// The operations whose descriptors are not public.
#pragma once

#include "core/primitive.h"

namespace primserve {

struct ReorderDesc {
  Desc src;
  Desc dst;
};

struct ConcatDesc {
  Desc dst;  // absent, or `any`, to let the library choose
  int axis;
};

}  // namespace primserve
