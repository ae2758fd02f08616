#include "primitives/reference.h"

#include <map>

#include "primitives/attention/attention.h"

namespace primserve {
namespace {

using Op = ps_attention_desc_t;

// Gives a channel of a key, or of its value.
using Reader = FunctionRef<double(int64_t key, int64_t channel)>;

int64_t key_head(const Op& op, int64_t head) {
  return head / (op.queries_desc.dims[1] / op.keys_desc.dims[1]);
}

// One row of dst, for the query whose own key is `own` among `keys`.
void attend(const Op& op, const Args& args, const Index& at, int64_t own, Range keys, Reader k,
            Reader v) {
  const Tensor q(args, PS_ARG_QUERIES, op.queries_desc), mask(args, PS_ARG_MASK, op.mask_desc);
  const Tensor live(args, PS_ARG_LIVE_KEYS, op.live_keys_desc), y(args, PS_ARG_DST, op.dst_desc);
  const Tensor relative(args, PS_ARG_BIAS, op.relative_bias_desc);
  const int64_t n = at[0], h = at[1], query = at[2];
  const Range seen = window_of(op, {own, own + 1}, keys);
  std::map<int64_t, double> scores;
  double peak = -INFINITY, sum = 0;
  for (int64_t key = seen.begin; key < seen.end; ++key) {
    if (present(op.live_keys_desc) && !live.at({n, 0, 0, key})) continue;
    double dot = 0;
    for (int64_t d = 0; d < op.keys_desc.dims[3]; ++d) dot += q.at({n, h, query, d}) * k(key, d);
    const double bias = present(op.mask_desc) ? mask.at({n, h, query, key}) : 0;
    scores[key] = (bias <= op.mask_threshold ? 0 : op.scale * dot) + bias;
    if (present(op.relative_bias_desc))
      scores[key] += relative.at({0, h, 0, relative_index(op, key - own)});
    peak = std::max(peak, scores[key]);
  }
  for (auto& [key, score] : scores) sum += score = std::exp(score - peak);
  const bool silent = std::isnan(sum) && op.softmax_kind == ps_softmax_nan_as_zero;
  for (int64_t e = 0; e < op.dst_desc.dims[3]; ++e) {
    double result = 0;
    for (const auto& [key, score] : scores) result += (silent ? 0 : score / sum) * v(key, e);
    y.set({n, h, query, e}, result);
  }
}

void run(const Op& op, const Args& args) {
  const Tensor k(args, PS_ARG_KEYS, op.keys_desc), v(args, PS_ARG_VALUES, op.values_desc);
  const int64_t keys = op.keys_desc.dims[2], queries = op.queries_desc.dims[2];
  std::vector<int64_t> starts = {0, std::max(keys, queries)};
  if (present(op.lengths_desc)) {
    starts.resize(op.lengths_desc.dims[0] + 2);
    sequence_offsets(op, args, starts.data());
  }
  for_each_index(1, collapsed(op.dst_desc, 3), [&](const Index& at) {
    const auto next = std::ranges::upper_bound(starts, at[2]);
    const int64_t n = at[0], g = key_head(op, at[1]);
    attend(
        op, args, at, at[2] + keys - queries, {next[-1], std::min(*next, keys)},
        [&](int64_t key, int64_t d) { return k.at({n, g, key, d}); },
        [&](int64_t key, int64_t e) { return v.at({n, g, key, e}); });
  });
}

void run_paged(const Op& op, const Args& args) {
  const Tensor k(args, PS_ARG_KEYS, op.keys_desc), v(args, PS_ARG_VALUES, op.values_desc);
  const Tensor cache(args, PS_ARG_KV_CACHE, op.kv_cache_desc);
  const int64_t size = op.keys_desc.dims[3];
  const double limit = op.kv_cache_desc.data_type == ps_f16 ? 65504 : INFINITY;
  std::vector<PagedSequence> sequences;
  for_each_paged_sequence(op, args, [&](const PagedSequence& each) { sequences.push_back(each); });
  for (const PagedSequence& sequence : sequences) {
    const auto value_at = [&](int64_t g, int64_t token, int64_t d) {
      return Index{sequence.pages[token / PS_PAGE_TOKENS], g, 0, token % PS_PAGE_TOKENS, d};
    };
    const auto key_at = [&](int64_t g, int64_t token, int64_t d) {
      const int64_t place = d * PS_PAGE_TOKENS + token % PS_PAGE_TOKENS;
      return Index{sequence.pages[token / PS_PAGE_TOKENS], g, 1, place / size, place % size};
    };
    for (int64_t row = sequence.tokens.begin; row < sequence.tokens.end; ++row) {
      const int64_t own = sequence.past + row - sequence.tokens.begin;
      for (int64_t head = 0; head < op.dst_desc.dims[1]; ++head) {
        const int64_t g = key_head(op, head);
        for (int64_t d = 0; d < size; ++d) {
          cache.set(key_at(g, own, d), std::clamp(k.at({0, g, row, d}), -limit, limit));
          cache.set(value_at(g, own, d), std::clamp(v.at({0, g, row, d}), -limit, limit));
        }
        attend(
            op, args, {0, head, row}, own, sequence.keys,
            [&](int64_t key, int64_t d) { return cache.at(key_at(g, key, d)); },
            [&](int64_t key, int64_t e) { return cache.at(value_at(g, key, e)); });
      }
    }
  }
}

}  // namespace

Runner attention_reference(const Op& op) {
  return std::bind_front(present(op.kv_cache_desc) ? run_paged : run, op);
}

}  // namespace primserve
