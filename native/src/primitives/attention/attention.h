// What attention's reference and its fast paths share.
#pragma once

#include "core/function_ref.h"
#include "primitives/selection.h"

namespace primserve {

// Writes where each packed sequence begins, and where the last one ends. That is two offsets more
// than there are lengths, since the rows left over are one more sequence. Throws unless they fit.
void sequence_offsets(const ps_attention_desc_t& op, const Args& args, int64_t* offsets);

// One sequence of paged attention.
struct PagedSequence {
  // Where its new tokens go.
  Range written() const { return {past, past + tokens.size()}; }

  Range tokens;  // its rows
  int64_t past;
  Range keys;  // those that any of its queries sees
  const int32_t* pages;
};

// Visits the sequences in order. Throws at one whose lengths or pages do not fit.
void for_each_paged_sequence(const ps_attention_desc_t& op, const Args& args,
                             FunctionRef<void(const PagedSequence&)> visit);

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
Runner plan_paged_attention(Request& request, const Kernels& kernels);
Runner attention_reference(const ps_attention_desc_t& op);

}  // namespace primserve
