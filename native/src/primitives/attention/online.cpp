#include "primitives/attention/online.h"

#include <cfloat>

namespace primserve {
namespace {

// The floats may lie outside the tensor.
void prefetch(const float* data, int64_t offset, int64_t count) {
  for (int64_t at = offset; at < offset + count; at += kAlignment / sizeof(float))
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(data) + at * sizeof(float)));
}

}  // namespace

AttentionSettings settings_of(const ps_attention_desc_t& op, ps_data_type_t page_type) {
  return {.format = {page_type, op.keys_desc.dims[3], op.values_desc.dims[3]},
          .scale = op.scale,
          .mask_threshold = present(op.mask_desc) ? op.mask_threshold : NAN,
          .hides_nan = op.softmax_kind == ps_softmax_nan_as_zero};
}

OnlineAttention::OnlineAttention(const AttentionKernels& kernels, const ps_attention_desc_t& op,
                                 const AttentionSettings& settings, const Queries& task)
    : kernels_(kernels),
      op_(op),
      settings_(settings),
      task_(task),
      tokens_{task.rows.begin / task.group, ceil_div(task.rows.end, task.group)} {
  std::fill_n(peaks_, task.rows.size(), -FLT_MAX);
  std::fill_n(sums_, task.rows.size(), 0.f);
}

void OnlineAttention::add_block(KeyBlock block, int64_t first, const Heads<>& biases,
                                bool finishes) {
  const auto in_block = [=](int64_t key) {
    return int(std::clamp<int64_t>(key - first, 0, kBlockKeys));
  };
  const int64_t next_queries = ceil_div(kTileQueries, task_.group) * task_.queries.row_stride;
  int64_t token = tokens_.begin, head = task_.rows.begin - token * task_.group;
  for (int64_t top = 0; top < task_.rows.size(); top += kTileQueries) {
    QueryTile tile;
    tile.rows = int(std::min<int64_t>(kTileQueries, task_.rows.size() - top));
    Range tokens = {token, token};
    for (int row = 0; row < tile.rows; ++row) {
      const Range seen = visible({token, tokens.end = token + 1});
      tile.queries[row] = task_.queries.at(head, token);
      tile.biases[row] = biases.at(head, token - tokens_.begin);
      tile.dst[row] = task_.dst.at(head, token);
      // Rows are far apart, so the hardware does not find them.
      prefetch(tile.dst[row], 0, settings_.format.value_size);
      prefetch(tile.queries[row], next_queries, settings_.format.key_size);
      tile.begins[row] = in_block(seen.begin);
      tile.ends[row] = in_block(seen.end);
      if (++head == task_.group) head = 0, ++token;
    }
    const Range seen = visible(tokens);
    tile.begin = in_block(seen.begin);
    tile.end = in_block(seen.end);
    if (tile.begin == tile.end) continue;
    tile.peaks = peaks_ + top;
    tile.sums = sums_ + top;
    tile.continues = seen.begin < first;
    tile.finishes = finishes && seen.end <= first + kBlockKeys;
    kernels_.attend(settings_, block, tile);
    // Later tiles find the block in the cache.
    block.ahead_of_keys = block.ahead_of_values = nullptr;
  }
}

}  // namespace primserve
