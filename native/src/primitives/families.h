// The kinds of primitive. Each is defined in the file of its name.
#pragma once

#include "core/primitive.h"

namespace primserve {

extern const Family kAttention, kBatchNormalization, kBinary, kChain, kConcat, kConvolution,
    kEltwise, kGather, kInnerProduct, kLayerNormalization, kLrn, kMatmul, kPooling, kPrefixSum,
    kReduction, kReorder, kSoftmax;

// The two kinds whose descriptors are not public.
struct ReorderDesc {
  Desc src;
  Desc dst;
};

struct ConcatDesc {
  Desc dst;  // absent, or `any`, to let the library choose
  int axis;
};

}  // namespace primserve
