// Softmax, reductions and normalisations.
#include "harness.h"

namespace {

// A mean far from zero shows up a variance that loses its digits.
Comparison normalization_comparison() {
  return {.of_largest = 1e-4,
          .values = {{PS_ARG_SRC, [] { return 100 + pick(-4, 4); }},
                     {PS_ARG_VARIANCE, [] { return pick_real(0.5f, 2); }}}};
}

unsigned random_flags() {
  return pick<unsigned>({0, ps_use_global_stats}) |
         pick<unsigned>(
             {0, ps_use_scaleshift, ps_use_scale, ps_use_shift, ps_use_scale | ps_use_shift});
}

ps_prop_kind_t random_forward() { return one_in(2) ? ps_forward_training : ps_forward_inference; }

}  // namespace

TEST(softmax, 80) {
  const int rank = pick(1, 4);
  const Desc data = dense_desc(random_shape(rank), ps_f32, random_order(rank));
  ps_softmax_desc_t op;
  OK(ps_softmax_forward_desc_init_v2(
      &op, ps_forward_inference, pick(family_of(ps_softmax).algorithms), &data, pick(0, rank - 1)));
  const float centre = pick<float>({0, 1000, -1000});
  const int masked = pick<int>({2, 1000});
  const auto logit = [=] {
    return one_in(masked) ? -INFINITY : one_in(3000) ? NAN : centre + pick_real(-8, 8);
  };
  compare(&op, {3e-6, op.alg_kind == ps_softmax_log ? 3e-7 : 0, {{PS_ARG_SRC, logit}}});
}

TEST(reduction, 100) {
  const int rank = pick(1, 4), first = pick(0, rank - 1), last = pick(first, rank);
  const Order order = random_order(rank);
  const Desc src = dense_desc(random_shape(rank), ps_f32, order);
  Shape reduced = shape(src);
  for (int i = first; i < last; ++i) reduced[order[i]] = 1;
  const Desc dst = any_layout(reduced);
  ps_reduction_desc_t op;
  OK(ps_reduction_desc_init(&op, pick(family_of(ps_reduction).algorithms), &src, &dst, 0, 0));
  compare(&op,
          {2e-5, 0, {{PS_ARG_SRC, [] { return one_in(5000) ? NAN : pick_real(0.99f, 1.01f); }}}});
}

TEST(batch_normalization, 60) {
  const int rank = pick<int>({2, 4, 5});
  const Desc data =
      dense_desc(random_shape(rank), ps_f32, one_in(2) ? channels_last(rank) : row_major(rank));
  const ps_prop_kind_t kind = element_count(data) ? random_forward() : ps_forward_inference;
  const unsigned relu = kind == ps_forward_inference && one_in(2) ? ps_fuse_bn_relu : 0;
  ps_batch_normalization_desc_t op;
  OK(ps_batch_normalization_forward_desc_init(&op, kind, &data, 0.01f, random_flags() | relu));
  compare(&op, normalization_comparison());
}

TEST(layer_normalization, 60) {
  const Desc data = row_major_desc(random_shape(pick(2, 4)));
  const ps_prop_kind_t kind = element_count(data) ? random_forward() : ps_forward_inference;
  ps_layer_normalization_desc_t op;
  OK(ps_layer_normalization_forward_desc_init(&op, kind, &data, nullptr, 0.01f, random_flags()));
  compare(&op, normalization_comparison());
}

TEST(prefix_sum, 30) {
  const int rank = pick(1, 4);
  const Desc data =
      dense_desc(random_shape(rank), pick(family_of(ps_prefix_sum).data_types), random_order(rank));
  ps_prefix_sum_desc_t op;
  OK(ps_prefix_sum_desc_init(&op, &data, pick(0, rank - 1)));
  compare(&op, {.values = {{PS_ARG_SRC, [] { return pick(-9, 9); }}}});
}
