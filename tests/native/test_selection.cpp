// Top-k, scatter, nonzero and non-maximum suppression.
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
  const int rows = pick(1, 9), count = pick(0, 12), length = one_in(3) ? 1 : pick(2, 20);
  const auto type = one_in(2) ? ps_f32 : pick(kAllTypes);
  const Desc data = row_major_desc({rows, length}, type),
             updates = row_major_desc({count, length}, type);
  const Desc indices = row_major_desc({count}, one_in(2) ? ps_s32 : ps_s64);
  ps_scatter_desc_t op;
  const auto alg = type == ps_f32 ? pick(family_of(ps_scatter).algorithms) : ps_alg_kind_undef;
  OK(ps_scatter_desc_init(&op, one_in(4) ? ps_alg_kind_undef : alg, &data, &indices, &updates));
  compare(&op, {.values = {{PS_ARG_SRC_1, [=] { return pick(-rows, rows - 1); }}}});
}

TEST(nonzero, 10) {
  const int size = pick(0, 70);
  const Desc src = row_major_desc({size}, ps_boolean), dst = row_major_desc({size}, ps_s64);
  const Desc count = row_major_desc({1}, ps_s64);
  ps_nonzero_desc_t op;
  OK(ps_nonzero_desc_init(&op, &src, &dst, &count));
  compare(&op, {.expected = "scan"});
}

TEST(non_max_suppression, 40) {
  const int batch = pick(0, 2), classes = pick(0, 3), size = pick(0, 80);
  const Desc boxes = row_major_desc({batch, size, 4}),
             scores = row_major_desc({batch, classes, size});
  const Desc thresholds = row_major_desc({2});
  const Desc dst = row_major_desc({batch, classes, pick(0, 60)}, ps_s64);
  ps_non_max_suppression_desc_t op;
  OK(ps_non_max_suppression_desc_init(&op, &boxes, &scores, &thresholds, &dst, pick(0, 1)));
  compare(&op, {.values = {{PS_ARG_SRC, [] { return one_in(50) ? NAN : double(pick(-1, 9)); }},
                           {PS_ARG_SRC_1, [] { return pick(0, 8) / 4.0; }},
                           {PS_ARG_SRC_2, [] { return pick(0, 4) / 4.0; }}}});
}
