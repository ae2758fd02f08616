// Runs a chain of convolutions and poolings on a few rows at a time, so that the tensors between
// them never leave a thread's own cache.
#pragma once

#include "primitives/selection.h"

namespace primserve {

// The chain's role for an argument of one of its stages; 0 for a tensor between two stages.
inline int chain_role(int role, size_t stage, size_t stages) {
  if (role == PS_ARG_SRC) return stage == 0 ? role : 0;
  if (role == PS_ARG_DST) return stage + 1 == stages ? role : 0;
  return role + int(stage) * PS_ARG_STAGE;
}

// src, weights, bias, dst and the operands of post-ops.
using StageData = std::array<void*, 4 + PS_MAX_POST_OPS>;

Runner plan_depth_first(Request& request, const Kernels& kernels);

}  // namespace primserve
