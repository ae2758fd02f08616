// What attention's reference and its fast path share.
#pragma once

#include "primitives/selection.h"

namespace primserve {

// Writes where each packed sequence begins, and where the last one ends. That is two offsets more
// than there are lengths, since the rows left over are one more sequence. Throws unless they fit.
void sequence_offsets(const ps_attention_desc_t& op, const Args& args, int64_t* offsets);

// The keys, among `keys`, in the windows of the queries whose own keys are `positions`.
inline Range window_of(const ps_attention_desc_t& op, Range positions, Range keys) {
  if (op.window_left >= 0) keys.begin = std::max(keys.begin, positions.begin - op.window_left);
  if (op.window_right >= 0) keys.end = std::min(keys.end, positions.end + op.window_right);
  return {keys.begin, std::max(keys.begin, keys.end)};
}

// The entry of the relative bias for a key that lies `distance` after its query.
inline int64_t relative_index(const ps_attention_desc_t& op, int64_t distance) {
  const int64_t reach = op.relative_bias_desc.dims[3] / 2;
  return std::clamp(distance, -reach, reach) + reach;
}

Runner plan_attention(Request& request, const Kernels& kernels);

}  // namespace primserve
