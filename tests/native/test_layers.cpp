// Pooling in training, LRN, PReLU and resampling.
#include "harness.h"

namespace {

Desc image(const Shape& shape) {
  return one_in(2) ? any_layout(shape)
                   : dense_desc(shape, ps_f32, channels_last(int(shape.size())));
}

// Batch and channels; now and then large enough for threads.
Shape leading_sizes() {
  return one_in(8) ? Shape{3, pick(200, 300)} : Shape{one_in(20) ? 0 : pick(1, 2), pick(1, 40)};
}

}  // namespace

TEST(pooling_in_training, 80) {
  const int rank = pick(1, 3);
  ps_dims_t kernel, strides, dilates, begin, end;
  Shape in = leading_sizes(), out = in;
  for (int i = 0; i < rank; ++i) {
    kernel[i] = rank == 1 && one_in(4) ? pick(250, 260) : pick(1, 5 - rank);
    strides[i] = pick(1, 3);
    dilates[i] = one_in(4);
    // A window may hold nothing but padding.
    begin[i] = pick(0, std::min(kernel[i], 3));
    end[i] = pick(1 - strides[i], std::min(kernel[i], 3));
    const int least = (kernel[i] - 1) * (dilates[i] + 1) + 1 - begin[i] - end[i];
    in.push_back(std::max(least, 1) + pick(0, 12 / rank - 2));
    out.push_back((in.back() - least) / strides[i] + 1);
  }
  const Desc src = image(in),
             dst = one_in(4) ? with_gaps(out, ps_f32, channels_last(rank + 2)) : image(out);
  const ps_alg_kind_t alg = one_in(3) ? ps_pooling_max : pick(family_of(ps_pooling).algorithms);
  ps_pooling_desc_t forward, backward;
  OK(ps_dilated_pooling_forward_desc_init(&forward, ps_forward_training, alg, &src, &dst, strides,
                                          kernel, dilates, begin, end, ps_padding_zero));
  OK(ps_dilated_pooling_backward_desc_init(&backward, alg, &src, &dst, strides, kernel, dilates,
                                           begin, end, ps_padding_zero));
  Comparison how = alg == ps_pooling_max ? Comparison{} : kSums;
  how.values[PS_ARG_SRC] = [] { return one_in(50) ? pick<double>({NAN, -INFINITY}) : pick(-2, 2); };
  compare(&forward, how);
  how.forward = &forward;
  compare(&backward, how);
  const Desc planes_in = row_major_desc(in), planes_out = row_major_desc(out);
  OK(ps_dilated_pooling_backward_desc_init(&backward, alg, &planes_in, &planes_out, strides, kernel,
                                           dilates, begin, end, ps_padding_zero));
  if (alg == ps_pooling_max) compare(&backward, how);
}

TEST(pooling_survives_a_workspace_that_it_did_not_write, 10) {
  const Desc src = image({1, 5, 4, 4}), dst = image({1, 5, 4, 4});
  const ps_dims_t ones = {1, 1}, kernel = {3, 3};
  ps_pooling_desc_t op;
  OK(ps_pooling_backward_desc_init(&op, ps_pooling_max, &src, &dst, ones, kernel, ones, ones,
                                   ps_padding_zero));
  // The harness still checks that nothing else is touched.
  compare(&op, {.values = {{PS_ARG_WORKSPACE, [] { return pick(0, 12); }}},
                .opaque = {PS_ARG_DIFF_SRC}});
}

TEST(lrn_in_training, 30) {
  const auto alg = pick(family_of(ps_lrn).algorithms);
  const int rank = pick(1, 3), size = pick(1, alg == ps_lrn_across_channels ? 7 : 6 - rank);
  Shape shape = leading_sizes();
  for (int i = 0; i < rank; ++i) shape.push_back(pick(1, 7 - rank));
  const Desc data = image(shape), diff = image(shape);
  ps_lrn_desc_t op;
  OK(ps_lrn_forward_desc_init(&op, ps_forward_training, alg, &data, size, 0.3f, 0.75f, 1.5f));
  compare(&op, {.relative = 2e-6});
  OK(ps_lrn_backward_desc_init(&op, alg, &diff, &data, size, 0.3f, 0.75f, 1.5f));
  compare(&op, {.of_largest = 2e-6});
}

TEST(prelu, 80) {
  const int rank = pick(1, 4);
  const Desc data = dense_desc(random_shape(rank), ps_f32, random_order(rank));
  const Desc weights = any_layout(with_some_ones(with_some_ones(shape(data))));
  ps_prelu_desc_t op;
  OK(ps_prelu_forward_desc_init(&op, ps_forward_inference, &data, &weights));
  compare(&op, {.values = {{PS_ARG_SRC, [] { return one_in(50) ? NAN : pick_real(-2, 2); }}}});
  if (element_count(data) == 0) return;
  OK(ps_prelu_backward_desc_init(&op, &data, &weights, &data, &weights));
  // Whole numbers add up exactly in any order.
  const auto whole = [] { return pick(-3, 3); };
  compare(&op, {.values = {{PS_ARG_SRC, whole}, {PS_ARG_DIFF_DST, whole}}});
}

TEST(resampling, 60) {
  const int rank = pick(1, 3);
  Shape in = leading_sizes(), out = in;
  for (int i = 0; i < rank; ++i) {
    in.push_back(pick(1, 14 / rank));
    out.push_back(one_in(30) ? 0 : pick(1, 16 / rank));
  }
  const Desc src = image(in), dst = image(out);
  const auto alg = pick(family_of(ps_resampling).algorithms);
  ps_resampling_desc_t op;
  OK(ps_resampling_forward_desc_init(&op, ps_forward_inference, alg, nullptr, &src, &dst));
  compare(&op, {.of_largest = 1e-6});
  const Desc spaced = with_gaps(out, ps_f32, channels_last(rank + 2));
  OK(ps_resampling_forward_desc_init(&op, ps_forward_inference, alg, nullptr, &src, &spaced));
  compare(&op, {.of_largest = 1e-6});
  OK(ps_resampling_backward_desc_init(&op, alg, nullptr, &src, &dst));
  compare(&op, kSums);
}

TEST(resampling_by_factors, 1) {
  const Desc src = any_layout({1, 2, 5, 4}), empty = any_layout({1, 2, 0, 4});
  const auto init = [](ps_resampling_desc_t& op, const float* factors, const Desc* from,
                       const Desc* to) {
    return ps_resampling_forward_desc_init(&op, ps_forward_inference, ps_resampling_linear, factors,
                                           from, to);
  };
  ps_resampling_desc_t op;
  const float factors[] = {1.5f, 0.5f};
  OK(init(op, factors, &src, nullptr));
  CHECK(shape(op.dst_desc) == Shape({1, 2, 7, 2}));
  for (const float bad : {-1.f, NAN, 1e20f}) {
    const float both[] = {1, bad};
    FAILS(init(op, both, &src, nullptr), ps_invalid_arguments);
  }
  FAILS(init(op, nullptr, &src, nullptr), ps_invalid_arguments);
  FAILS(init(op, nullptr, &empty, &src), ps_invalid_arguments);
}
