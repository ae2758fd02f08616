// Weighted sums of tensors in any layouts and types: the scaled reorder, and the sum.
#pragma once

#include "core/primitive.h"
#include "tensor/descriptor.h"

namespace primserve {

// dst = shift + the sum of the terms, in f32. A term may be dst itself.
struct ScaledSum {
  struct Term {
    int role;
    Desc desc;
    float scale;
  };
  std::vector<Term> terms;
  Desc dst;
  // More factors of the first term, one for each index of the axes in the mask.
  std::vector<float> scales = {};
  int mask = 0;
  float shift = 0;
  bool rounds_down = false;
};

Runner plan_scaled_sum(const ScaledSum& op, int threads);

}  // namespace primserve
