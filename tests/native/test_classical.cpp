// Tree ensembles and sorted tables.
#include "core/ordered_key.h"
#include "harness.h"

namespace {

double feature_value() {
  return one_in(6) ? pick<double>({NAN, INFINITY, -INFINITY, -0.0, 1e-40}) : pick(-4, 4);
}

// The fields of one node after another. Most children lie a little ahead, as those of trees do,
// but any field may be anything: no table may make the primitive crash or run for ever.
std::function<double()> node_fields(int features, int leaves, bool has_float_keys) {
  return [=, position = 0]() mutable -> double {
    const int node = position / 4, field = position++ % 4;
    if (one_in(20)) return std::ldexp(pick_real(-1, 1), 31);
    if (field == 0) return pick(0, features - 1);
    if (field == 3) return one_in(5) ? 0 : node + pick(1, 30);
    if (field == 2) return has_float_keys ? std::ldexp(pick_real(0, 1), 31) : pick(0, 4);
    return has_float_keys && one_in(2) ? ordered_key(float(feature_value())) : pick(0, leaves - 1);
  };
}

}  // namespace

TEST(tree_ensemble, 60) {
  const bool is_wide = one_in(10), has_many_rows = !is_wide && one_in(4);
  const int rows = has_many_rows ? pick(100, 600) : one_in(3) ? 1 : pick(0, 9);
  const int trees = !has_many_rows && one_in(3) ? pick(400, 700) : pick(0, 12);
  const int features = is_wide ? pick(6000, 17000) : pick(1, 9), leaves = pick(1, 30);
  const int width = pick(1, 3), targets = width + (one_in(2) ? 0 : pick(1, 3));
  const auto key_type = one_in(3) ? ps_s32 : ps_f32, type = one_in(3) ? ps_f64 : ps_f32;
  const bool is_transposed = rows > 1 && features > 1 && one_in(5);
  const Desc src =
                 dense_desc({rows, features}, key_type, is_transposed ? Order{1, 0} : Order{0, 1}),
             nodes = row_major_desc({trees + pick(0, 200), 4}, ps_s32),
             values = row_major_desc({leaves, width}, type),
             dst = row_major_desc({rows, targets}, type);
  const auto alg = one_in(2) ? ps_reduction_sum : one_in(2) ? ps_reduction_min : ps_reduction_max;
  ps_tree_ensemble_desc_t op;
  OK(ps_tree_ensemble_desc_init(&op, alg, &src, &nodes, &values, &dst, trees));
  compare(&op, {.values = {{PS_ARG_SRC, feature_value},
                           {PS_ARG_SRC_1, node_fields(features, leaves, key_type == ps_f32)},
                           {PS_ARG_SRC_2, [] { return pick_real(-2, 2) / 3.0; }}},
                .expected = is_transposed ? "reordered" : "lanes"});
}

TEST(tree_ensemble_refuses_what_does_not_fit, 1) {
  const auto init = [](Shape src, Shape nodes, Shape values, Shape dst, int trees) {
    const Desc a = row_major_desc(src), b = row_major_desc(nodes, ps_s32),
               c = row_major_desc(values), d = row_major_desc(dst);
    ps_tree_ensemble_desc_t op;
    return ps_tree_ensemble_desc_init(&op, ps_reduction_sum, &a, &b, &c, &d, trees);
  };
  OK(init({2, 3}, {5, 4}, {3, 2}, {2, 2}, 5));
  FAILS(init({2, 3}, {5, 4}, {3, 2}, {2, 2}, 6), ps_invalid_arguments);
  FAILS(init({2, 0}, {5, 4}, {3, 2}, {2, 2}, 5), ps_invalid_arguments);
  FAILS(init({2, 3}, {5, 3}, {3, 2}, {2, 2}, 5), ps_invalid_arguments);
  FAILS(init({2, 3}, {5, 4}, {0, 2}, {2, 2}, 5), ps_invalid_arguments);
  FAILS(init({2, 3}, {5, 4}, {3, 2}, {2, 1}, 5), ps_invalid_arguments);
  FAILS(init({2, 3}, {5, 4}, {3, 2}, {3, 2}, 5), ps_invalid_arguments);
}

TEST(search_sorted, 40) {
  const auto type = pick(family_of(ps_search_sorted).data_types);
  const Shape shape = random_shape(pick(1, 3));
  const Desc src = row_major_desc(shape, type), table = row_major_desc({pick(0, 20)}, type),
             dst = row_major_desc(shape, ps_s32);
  ps_search_sorted_desc_t op;
  OK(ps_search_sorted_desc_init(&op, one_in(2) ? ps_search_find : ps_search_lower_bound, &src,
                                &table, &dst));
  const auto ascending = [last = -6]() mutable { return last += pick(0, 1); };
  compare(&op, {.values = {{PS_ARG_SRC, feature_value}, {PS_ARG_SRC_1, ascending}}});
}
