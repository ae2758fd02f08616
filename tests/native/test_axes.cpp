// Softmax, reductions and normalisations.
#include <climits>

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
ps_prop_kind_t random_backward() { return one_in(3) ? ps_backward_data : ps_backward; }

Shape filled_shape(int rank) {
  Shape shape = random_shape(rank);
  std::ranges::replace(shape, 0, 1);
  return shape;
}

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

TEST(softmax_backward, 40) {
  const int rank = pick(1, 4), axis = pick(0, rank - 1);
  const Desc data = dense_desc(random_shape(rank), ps_f32, random_order(rank));
  const auto alg = pick(family_of(ps_softmax).algorithms);
  ps_softmax_desc_t forward, op;
  OK(ps_softmax_forward_desc_init_v2(&forward, ps_forward_training, alg, &data, axis));
  OK(ps_softmax_backward_desc_init_v2(&op, alg, &data, &data, axis));
  compare(&op, {.of_largest = 2e-6, .forward = &forward});
}

TEST(reduction, 100) {
  const int rank = pick(1, 4), first = pick(0, rank - 1), last = pick(first, rank);
  const Order order = random_order(rank);
  const auto type = one_in(4) ? pick<ps_data_type_t>({ps_f64, ps_s64, ps_u64}) : ps_f32;
  const Desc src = dense_desc(random_shape(rank), type, order);
  Shape reduced = shape(src);
  for (int i = first; i < last; ++i) reduced[order[i]] = 1;
  const Desc dst = named_desc(reduced, type, ps_any);
  ps_reduction_desc_t op;
  OK(ps_reduction_desc_init(&op, pick(family_of(ps_reduction).algorithms), &src, &dst, 0, 0));
  if (!is_float(type)) return compare(&op, {});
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

// With these statistics, no rounding moves a result across zero.
TEST(batch_normalization_with_relu_in_training, 20) {
  const Desc data = dense_desc(filled_shape(4), ps_f32, random_order(4));
  ps_batch_normalization_desc_t op;
  OK(ps_batch_normalization_forward_desc_init(&op, ps_forward_training, &data, 0.01f,
                                              ps_fuse_bn_relu | ps_use_global_stats));
  Comparison how = normalization_comparison();
  how.values[PS_ARG_MEAN] = [] { return 100; };
  compare(&op, how);
}

TEST(batch_normalization_backward, 60) {
  const int rank = pick(2, 5);
  const Shape shape = filled_shape(rank);
  const Desc data = dense_desc(shape, ps_f32, one_in(2) ? channels_last(rank) : random_order(rank));
  const Desc diff = any_layout(shape);
  const unsigned flags = random_flags() | (one_in(2) ? ps_fuse_bn_relu : 0);
  ps_batch_normalization_desc_t forward, op;
  OK(ps_batch_normalization_forward_desc_init(&forward, ps_forward_training, &data, 0.01f, flags));
  OK(ps_batch_normalization_backward_desc_init(&op, random_backward(), &diff, &data, 0.01f, flags));
  Comparison how = normalization_comparison();
  how.forward = &forward;
  compare(&op, how);
}

TEST(batch_normalization_of_blocked_data_shares_its_workspace, 5) {
  const Desc data = named_desc({2, pick(1, 20), 3, 5}, ps_f32, ps_nChw8c);
  const Desc diff = named_desc(shape(data), ps_f32, pick<ps_memory_format_t>({ps_nhwc, ps_nChw8c}));
  const unsigned flags = ps_use_scaleshift | ps_fuse_bn_relu;
  ps_batch_normalization_desc_t forward, op;
  OK(ps_batch_normalization_forward_desc_init(&forward, ps_forward_training, &data, 0.01f, flags));
  OK(ps_batch_normalization_backward_desc_init(&op, ps_backward, &diff, &data, 0.01f, flags));
  compare(&op, {.of_largest = 1e-5, .expected = "reordered", .forward = &forward});
}

// Two samples of two channels, so that each standardised value is 1 or -1.
TEST(batch_normalization_binds_its_arguments_in_order, 1) {
  using Floats = std::vector<float>;
  Floats x = {1, 0, 3, 4}, weights = {2, 3, 10, 0}, dy = {5, 6, 7, 8};
  Floats y(4), mean(2), variance(2), mask(1), dx(4, 99), diff_weights(4);
  const auto engine = make_engine(1);
  const auto run = [&](const auto& op, std::vector<Floats*> inputs, std::vector<Floats*> outputs) {
    ps_primitive_desc_t pd;
    OK(ps_primitive_desc_create(&pd, &op, engine.get(), nullptr));
    const auto pd_owner = owned(pd, ps_primitive_desc_destroy);
    std::vector<std::shared_ptr<ps_primitive>> memories;
    const auto memory = [&](ps_query_t what, size_t index, Floats* data) {
      const Desc* desc =
          ps_primitive_desc_query_memory_d(ps_primitive_desc_query_pd(pd, what, int(index)));
      return memories.emplace_back(make_memory(deref(desc), data->data())).get();
    };
    std::vector<ps_primitive_at_t> in;
    std::vector<const_ps_primitive_t> out;
    for (Floats* data : inputs) in.push_back({memory(ps_query_input_pd, in.size(), data), 0});
    for (Floats* data : outputs) out.push_back(memory(ps_query_output_pd, out.size(), data));
    ps_primitive_t primitive;
    OK(ps_primitive_create(&primitive, pd, in.data(), out.data()));
    const auto primitive_owner = owned(primitive, ps_primitive_destroy);
    ps_stream_t stream;
    OK(ps_stream_create(&stream, ps_eager));
    OK(ps_stream_submit(owned(stream, ps_stream_destroy).get(), 1, &primitive, nullptr));
  };
  const Desc data = named_desc({2, 2}, ps_f32, ps_nc);
  const unsigned flags = ps_use_scaleshift | ps_fuse_bn_relu;
  ps_batch_normalization_desc_t op;
  OK(ps_batch_normalization_forward_desc_init(&op, ps_forward_training, &data, 0, flags));
  run(op, {&x, &weights}, {&y, &mean, &variance, &mask});
  CHECK(y == Floats({8, 0, 12, 3}) && mean == Floats({2, 2}) && variance == Floats({1, 4}));
  OK(ps_batch_normalization_backward_desc_init(&op, ps_backward, &data, &data, 0, flags));
  run(op, {&x, &mean, &variance, &dy, &weights, &mask}, {&dx, &diff_weights});
  CHECK(dx == Floats(4) && diff_weights == Floats({2, 8, 12, 8}));
}

TEST(layer_normalization_backward, 60) {
  const Desc data =
      row_major_desc(one_in(10) ? Shape{pick(1, 40), 2500} : filled_shape(pick(2, 4)));
  const unsigned flags = random_flags();
  ps_layer_normalization_desc_t forward, op;
  OK(ps_layer_normalization_forward_desc_init(&forward, ps_forward_training, &data, nullptr, 0.01f,
                                              flags));
  OK(ps_layer_normalization_backward_desc_init(&op, random_backward(), &data, &data, nullptr, 0.01f,
                                               flags));
  Comparison how = normalization_comparison();
  how.forward = &forward;
  compare(&op, how);
}

TEST(layer_normalization, 60) {
  const Desc data = row_major_desc(random_shape(pick(2, 4)));
  const ps_prop_kind_t kind = element_count(data) ? random_forward() : ps_forward_inference;
  ps_layer_normalization_desc_t op;
  OK(ps_layer_normalization_forward_desc_init(&op, kind, &data, nullptr, 0.01f, random_flags()));
  compare(&op, normalization_comparison());
}

TEST(rms_normalization, 30) {
  const Desc data = row_major_desc(random_shape(pick(2, 4)));
  const unsigned flags = ps_rms_norm | (one_in(2) ? unsigned{ps_use_scale} : 0);
  ps_layer_normalization_desc_t op;
  FAILS(ps_layer_normalization_forward_desc_init(&op, ps_forward_training, &data, nullptr, 0.01f,
                                                 flags),
        ps_invalid_arguments);
  OK(ps_layer_normalization_forward_desc_init(&op, ps_forward_inference, &data, nullptr, 0.01f,
                                              flags));
  // The squares of the large values overflow f32.
  const auto value = [largest = one_in(3) ? 1e30f : 2] { return pick_real(0, largest); };
  compare(&op, {.of_largest = 1e-5, .values = {{PS_ARG_SRC, value}}});
}

TEST(normalization_of_flat_data_large_means_and_outliers, 60) {
  const Desc data = dense_desc({pick(1, 3), pick(1, 20), pick(1, 800)}, ps_f32,
                               one_in(2) ? channels_last(3) : row_major(3));
  const float centre = pick<float>({3.3f, 1e3f, -7e6f, 1e30f, 3e38f}), spread = pick<float>({0, 1});
  // Among values of 3e38, an outlier would make the scale of a batch norm denormal.
  const int rarity = centre < 1e38f && one_in(2) ? 300 : INT_MAX;
  const auto value = [=] { return one_in(rarity) ? 1e25f : centre + pick_real(-spread, spread); };
  ps_batch_normalization_desc_t batch;
  ps_layer_normalization_desc_t layer;
  const Desc rows = row_major_desc(shape(data));
  OK(ps_batch_normalization_forward_desc_init(&batch, ps_forward_inference, &data, 1e-12f,
                                              ps_use_scaleshift));
  OK(ps_layer_normalization_forward_desc_init(&layer, ps_forward_inference, &rows, nullptr, 1e-12f,
                                              ps_use_scaleshift));
  compare(&batch, {.of_largest = 1e-5, .values = {{PS_ARG_SRC, value}}});
  ps_layer_normalization_desc_t instance;
  OK(ps_layer_normalization_forward_desc_init(&instance, ps_forward_inference, &data, nullptr,
                                              1e-12f, 0));
  compare(&instance, {.of_largest = 1e-5, .values = {{PS_ARG_SRC, value}}, .expected = "simd"});
  compare(&layer, {.of_largest = 1e-5, .values = {{PS_ARG_SRC, value}}});
}

TEST(the_mean_of_flat_data_is_exact, 20) {
  const Desc src = dense_desc({pick(1, 20), pick(1, 3000)}, ps_f32, random_order(2)),
             dst = any_layout({src.dims[0], 1});
  ps_reduction_desc_t op;
  OK(ps_reduction_desc_init(&op, ps_reduction_mean, &src, &dst, 0, 0));
  compare(&op, {.values = {{PS_ARG_SRC, [value = pick_real(-9, 9)] { return value; }}}});
}

TEST(prefix_sum, 30) {
  const int rank = pick(1, 4);
  const Desc data =
      dense_desc(random_shape(rank), pick(family_of(ps_prefix_sum).data_types), random_order(rank));
  ps_prefix_sum_desc_t op;
  OK(ps_prefix_sum_desc_init(&op, &data, pick(0, rank - 1)));
  compare(&op, {.values = {{PS_ARG_SRC, [] { return pick(-9, 9); }}}});
}
