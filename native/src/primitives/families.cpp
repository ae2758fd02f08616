#include "primitives/families.h"

namespace primserve {

const std::vector<const Family*>& families() {
  static const std::vector<const Family*> all = {
      &kAttention,    &kBatchNormalization, &kBinary,    &kChain,
      &kConcat,       &kConvolution,        &kEltwise,   &kGather,
      &kInnerProduct, &kLayerNormalization, &kLrn,       &kMatmul,
      &kPooling,      &kPrefixSum,          &kReduction, &kReorder,
      &kSoftmax};
  return all;
}

}  // namespace primserve
