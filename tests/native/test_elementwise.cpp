// Eltwise and binary.
#include "core/arithmetic.h"
#include "harness.h"

namespace {

double special_value() {
  return pick<double>({0, -0.0, 1, -1, 0.5, 2.5, INFINITY, -INFINITY, NAN});
}

void compare_eltwise(ps_alg_kind_t alg, const Desc& data, const Comparison& how) {
  const float alpha =
      pick<float>({0, 0.25f, 1.5f}) + (alg == ps_eltwise_pow || alg == ps_eltwise_swish);
  const float beta = alg == ps_eltwise_pow ? pick<float>({0, 0.5f, -0.5f, -1, 2, 3, 1.7f}) : 2;
  ps_eltwise_desc_t op;
  OK(ps_eltwise_forward_desc_init(&op, ps_forward_inference, alg, &data, alpha, beta));
  compare(&op, how);
}

}  // namespace

TEST(eltwise, 6) {
  for (ps_alg_kind_t alg : family_of(ps_eltwise).algorithms) {
    compare_eltwise(alg, dense_desc(random_shape(3), ps_f32, random_order(3)), {2e-6, 3e-7});
  }
  compare_eltwise(ps_eltwise_tanh, with_gaps({3, 19}, ps_f32, {0, 1}), {2e-6});
}

TEST(eltwise_on_special_values, 8) {
  for (ps_alg_kind_t alg : family_of(ps_eltwise).algorithms) {
    compare_eltwise(alg, row_major_desc({61}), {2e-6, 3e-7, {{PS_ARG_SRC, special_value}}});
  }
}

TEST(eltwise_keeps_its_relative_accuracy_over_the_range, 2) {
  const auto spread = [] { return std::ldexp(pick_real(-1, 1), pick(-30, 6)); };
  for (auto alg : {ps_eltwise_exp, ps_eltwise_log, ps_eltwise_tanh, ps_eltwise_logistic,
                   ps_eltwise_elu, ps_eltwise_soft_relu, ps_eltwise_erf, ps_eltwise_round,
                   ps_eltwise_mish, ps_eltwise_atan, ps_eltwise_expm1, ps_eltwise_log1p}) {
    compare_eltwise(alg, row_major_desc({5000}), {1e-6, 0, {{PS_ARG_SRC, spread}}});
  }
}

TEST(sine_and_cosine_of_large_angles, 1) {
  const auto angle = [] { return std::ldexp(pick_real(-1, 1), pick(0, 40)); };
  for (auto alg : {ps_eltwise_sin, ps_eltwise_cos})
    compare_eltwise(alg, row_major_desc({5000}), {0, 3e-7, {{PS_ARG_SRC, angle}}});
}

TEST(eltwise_backward, 6) {
  for (ps_alg_kind_t alg : family_of(ps_eltwise).algorithms) {
    const Shape shape = random_shape(3);
    const Order order = random_order(3);
    const Desc data = dense_desc(shape, ps_f32, order);
    const Desc diff =
        one_in(3) && shape[order[2]] > 1 ? with_gaps(shape, ps_f32, order) : any_layout(shape);
    ps_eltwise_desc_t op;
    OK(ps_eltwise_backward_desc_init(&op, alg, &diff, &data, pick<float>({0.25f, 1.5f}),
                                     pick<float>({0, 0.5f, -1, 2, 1.7f})));
    // Quarters fall on the corners.
    const auto saved = [] { return one_in(2) ? pick(-16, 16) / 4.f : pick_real(-6, 6); };
    compare(&op, {3e-6, 5e-7, {{PS_ARG_SRC, saved}, {PS_ARG_DST, saved}}});
  }
}

TEST(eltwise_backward_far_from_zero, 1) {
  const Desc data = row_major_desc({500});
  const auto far = [] { return std::ldexp(pick_real(-1, 1), pick(0, 100)); };
  for (auto alg :
       {ps_eltwise_tanh, ps_eltwise_elu, ps_eltwise_soft_relu, ps_eltwise_logistic, ps_eltwise_erf,
        ps_eltwise_swish, ps_eltwise_mish, ps_eltwise_gelu_erf, ps_eltwise_gelu_tanh}) {
    ps_eltwise_desc_t op;
    OK(ps_eltwise_backward_desc_init(&op, alg, &data, &data, 1, 0));
    compare(&op, {3e-6, 5e-7, {{PS_ARG_SRC, far}}});
  }
}

TEST(eltwise_of_doubles, 1) {
  for (ps_alg_kind_t alg : family_of(ps_eltwise).algorithms)
    compare_eltwise(alg, dense_desc(random_shape(3), ps_f64, random_order(3)), {});
}

TEST(relu_of_narrow_integers, 10) {
  const Desc data =
      dense_desc(random_shape(3), pick<ps_data_type_t>({ps_s8, ps_u8, ps_s16}), random_order(3));
  compare_eltwise(ps_eltwise_relu, data, {});
}

TEST(binary, 200) {
  const Shape shape = random_shape(pick(1, 4));
  const auto alg = pick(family_of(ps_binary).algorithms);
  auto type = one_in(2) ? ps_f32 : pick(kAllTypes);
  while (is_bitwise(alg) && is_float(type)) type = pick(kAllTypes);
  const bool compares = alg >= ps_binary_ge && alg <= ps_binary_ne;
  const Desc a = random_layout(with_some_ones(shape), type),
             b = random_layout(with_some_ones(shape), type);
  const Desc condition = random_layout(with_some_ones(shape), ps_boolean);
  const Desc dst = random_layout(shape, compares ? ps_boolean : type);
  ps_binary_desc_t op;
  OK(alg == ps_binary_select ? ps_select_desc_init(&op, &a, &b, &condition, &dst)
                             : ps_binary_desc_init(&op, alg, &a, &b, &dst));
  Comparison exactly;
  if (one_in(3)) exactly.values = {{PS_ARG_SRC_0, special_value}, {PS_ARG_SRC_1, special_value}};
  compare(&op, exactly);
}

TEST(binary_with_post_ops, 30) {
  const Shape shape = random_shape(3);
  const Desc a = random_layout(shape), b = random_layout(with_some_ones(shape)),
             dst = random_layout(shape);
  ps_binary_desc_t op;
  OK(ps_binary_desc_init(&op, ps_binary_mul, &a, &b, &dst));
  compare(&op, {.of_largest = 2e-6}, random_attributes(shape, random_order(3), false).get());
}

TEST(binary_on_short_rows_with_gaps, 30) {
  const Shape shape = {pick(1, 3), pick(1, 70), pick(1, 90)};
  const Order order = channels_last(3);
  const auto layout = [&](const Shape& sizes) {
    return one_in(2) ? with_gaps(sizes, ps_f32, order) : dense_desc(sizes, ps_f32, order);
  };
  const Desc a = layout(shape), b = layout(with_some_ones(shape)), dst = layout(shape);
  ps_binary_desc_t op;
  OK(ps_binary_desc_init(&op, ps_binary_sub, &a, &b, &dst));
  compare(&op, {.of_largest = 2e-6}, random_attributes(shape, order, false).get());
}
