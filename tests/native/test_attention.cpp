// Paged attention and rotary embedding.
#include "harness.h"

namespace {

TEST(paged_attention, 40) {
  const bool is_long = one_in(4);
  const int groups = pick(1, 2), heads = groups * pick(1, 4), size = pick(1, is_long ? 5 : 36);
  const int sequences = pick(1, is_long ? 1 : 3), width = is_long ? 20 : 2;
  std::vector<int> lengths(sequences), pasts(sequences);
  for (int i = 0; i < sequences; ++i) {
    lengths[i] = one_in(2) ? 1 : pick(0, 40);
    const int room = width * PS_PAGE_TOKENS - lengths[i];
    pasts[i] = one_in(3) ? room : pick(0, room);
  }
  const auto rows = [&, tokens = std::reduce(lengths.begin(), lengths.end())](int count) {
    return with_gaps({1, count, tokens, size}, ps_f32, {0, 2, 1, 3});
  };
  const Desc q = rows(heads), k = rows(groups), v = rows(groups), dst = rows(heads);
  ps_attention_desc_t op;
  OK(ps_attention_desc_init(&op, ps_softmax_accurate, &q, &k, &v, nullptr, nullptr, &dst, 0.5f));
  op.window_left = one_in(2) ? -1 : pick(0, width * PS_PAGE_TOKENS);
  op.window_right = 0;
  op.lengths_desc = op.past_lengths_desc = row_major_desc({sequences}, ps_s32);
  op.page_tables_desc = row_major_desc({sequences, width}, ps_s32);
  op.kv_cache_desc = row_major_desc({sequences * width, groups, 2, PS_PAGE_TOKENS, size},
                                    one_in(2) ? ps_f16 : ps_f32);
  Comparison how = kSums;
  how.expected = "gemm";
  how.opaque = {PS_ARG_KV_CACHE};
  how.values[PS_ARG_KV_CACHE] = [] { return pick_real(-2, 2); };
  how.values[PS_ARG_LENGTHS] = [&, i = 0]() mutable { return lengths[i++]; };
  how.values[PS_ARG_PAST_LENGTHS] = [&, i = 0]() mutable { return pasts[i++]; };
  how.values[PS_ARG_PAGE_TABLES] = [page = sequences * width]() mutable { return --page; };
  compare(&op, how);
}

TEST(rotary_embedding, 40) {
  Shape sizes = random_shape(pick(2, 4)), angles = with_some_ones(sizes);
  angles.back() = pick(0, 20);
  sizes.back() = 2 * angles.back() + pick<int>({0, 0, 3});
  const auto rows = [&] {
    Order order = random_order(int(sizes.size()) - 1);
    order.push_back(int(order.size()));
    return with_gaps(sizes, ps_f32, order);
  };
  const Desc src = rows(), dst = rows(), table = any_layout(angles);
  ps_rotary_embedding_desc_t op;
  OK(ps_rotary_embedding_desc_init(&op, &src, &table, &dst, one_in(2)));
  compare(&op, {.of_largest = 2e-7});
}

}  // namespace
