#include "primitives/families.h"

namespace primserve {

const std::vector<const Family*>& families() {
  static const std::vector<const Family*> all = {
      &kBatchNormalization, &kBinary, &kConcat,  &kConvolution, &kEltwise, &kGather, &kInnerProduct,
      &kLayerNormalization, &kMatmul, &kPooling, &kReduction,   &kReorder, &kSoftmax};
  return all;
}

}  // namespace primserve
