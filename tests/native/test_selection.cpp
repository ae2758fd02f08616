// Top-k and scatter.
#include "harness.h"

TEST(top_k, 60) {
  const int rank = pick(1, 3), axis = pick(0, rank - 1);
  const auto type = one_in(2) ? ps_f32 : pick(kAllTypes);
  Shape from = random_shape(rank);
  from[axis] = pick(1, 40);
  Shape to = from;
  to[axis] = pick(0, int(from[axis]));
  const Desc src = random_layout(from, type), dst = random_layout(to, type),
             indices = random_layout(to, ps_s64);
  ps_top_k_desc_t op;
  OK(ps_top_k_desc_init(&op, one_in(2) ? ps_reduction_max : ps_reduction_min, &src, &dst, &indices,
                        axis));
  compare(&op, {.values = {{PS_ARG_SRC, [] { return one_in(9) ? NAN : double(pick(-5, 5)); }}}});
}

TEST(scatter, 30) {
  const int rows = pick(1, 9), count = pick(0, 12), length = pick(1, 20);
  const auto type = pick(kAllTypes);
  const Desc data = row_major_desc({rows, length}, type),
             updates = row_major_desc({count, length}, type);
  const Desc indices = row_major_desc({count}, one_in(2) ? ps_s32 : ps_s64);
  ps_scatter_desc_t op;
  OK(ps_scatter_desc_init(&op, ps_alg_kind_undef, &data, &indices, &updates));
  compare(&op, {.values = {{PS_ARG_SRC_1, [=] { return pick(-rows, rows - 1); }}}});
}
