// Convolution and pooling.
#include <variant>

#include "harness.h"
#include "primitives/selection.h"

namespace {

// A random window over a channels-last tensor.
struct Geometry {
  Geometry(int rank, int largest_kernel, int largest_size) {
    for (int i = 0; i < rank; ++i) {
      kernel[i] = pick(1, largest_kernel);
      strides[i] = one_in(2) ? 1 : pick(2, 3);
      dilates[i] = one_in(4) ? pick(1, 2) : 0;
      begin[i] = one_in(2) ? 0 : pick(0, kernel[i]);
      end[i] = one_in(2) ? begin[i] : pick(1 - strides[i], kernel[i]);
      add_axis(pick(1, largest_size));
    }
  }

  void add_axis(int size) {
    const size_t i = inputs.size();
    const int span = (kernel[i] - 1) * (dilates[i] + 1) + 1, pads = begin[i] + end[i];
    inputs.push_back(std::max(size, span - pads));
    outputs.push_back((inputs[i] + pads - span) / strides[i] + 1);
  }

  Shape with_spatial(Shape leading, const Shape& spatial) const {
    for (int64_t size : spatial) leading.push_back(size);
    return leading;
  }

  Desc activations(int channels, const Shape& spatial) const {
    const Shape shape = with_spatial({batch, channels}, spatial);
    return one_in(3) ? with_gaps(shape, ps_f32, channels_last(int(shape.size())))
                     : any_layout(shape);
  }

  Desc weights(int groups, int rows, int cols) const {
    const Shape filters = groups > 1 ? Shape{groups, rows, cols} : Shape{rows, cols};
    return any_layout(with_spatial(filters, {kernel, kernel + inputs.size()}));
  }

  int batch = one_in(20) ? 0 : pick(1, 2);
  ps_dims_t kernel = {}, strides = {}, dilates = {}, begin = {}, end = {};
  Shape inputs, outputs;
};

ps_convolution_desc_t convolution_op(const Geometry& g, const Desc& src, const Desc& dst,
                                     int groups, ps_alg_kind_t alg = ps_convolution_direct) {
  const Desc weights = g.weights(groups, dst.dims[1] / groups, src.dims[1] / groups);
  const Desc bias = any_layout({dst.dims[1]});
  ps_convolution_desc_t op;
  OK(ps_dilated_convolution_forward_desc_init(&op, ps_forward_inference, alg, &src, &weights,
                                              one_in(4) ? nullptr : &bias, &dst, g.strides,
                                              g.dilates, g.begin, g.end, ps_padding_zero));
  return op;
}

ps_pooling_desc_t pooling_op(const Geometry& g, const Desc& src, const Desc& dst) {
  ps_pooling_desc_t op;
  OK(ps_dilated_pooling_forward_desc_init(
      &op, ps_forward_inference, pick(family_of(ps_pooling).algorithms), &src, &dst, g.strides,
      g.kernel, g.dilates, g.begin, g.end, ps_padding_zero));
  return op;
}

void compare_convolution(const Geometry& g, int groups, int inputs, int outputs,
                         const char* expected, ps_alg_kind_t alg = ps_convolution_direct) {
  const Desc src = g.activations(groups * inputs, g.inputs),
             dst = g.activations(groups * outputs, g.outputs);
  const ps_convolution_desc_t op = convolution_op(g, src, dst, groups, alg);
  Comparison how = kSums;
  how.expected = expected;
  compare(&op, how, random_attributes(shape(dst), channels_last(dst.ndims)).get());
}

// The passes that lead from a convolution's dst to its src, and deconvolution's backward data.
void compare_transposed(const Geometry& g, int groups, int inputs, int outputs,
                        const char* expected, bool winograd = false) {
  const Desc large = g.activations(groups * outputs, g.inputs),
             small = g.activations(groups * inputs, g.outputs);
  const Desc weights = g.weights(groups, outputs, inputs),
             turned = g.weights(groups, inputs, outputs);
  const Desc bias = any_layout({groups * outputs});
  const auto alg = winograd ? ps_deconvolution_winograd : ps_deconvolution_direct;
  Comparison how = kSums;
  how.expected = expected;
  ps_convolution_desc_t op;
  if (one_in(2)) {
    OK(ps_dilated_deconvolution_forward_desc_init(&op, ps_forward_inference, alg, &small, &weights,
                                                  one_in(4) ? nullptr : &bias, &large, g.strides,
                                                  g.dilates, g.begin, g.end, ps_padding_zero));
    return compare(&op, how, random_attributes(shape(large), channels_last(large.ndims)).get());
  }
  OK(one_in(3) ? ps_dilated_deconvolution_backward_data_desc_init(&op, alg, &small, &weights,
                                                                  &large, g.strides, g.dilates,
                                                                  g.begin, g.end, ps_padding_zero)
               : ps_dilated_convolution_backward_data_desc_init(
                     &op, winograd ? ps_convolution_winograd : ps_convolution_direct, &large,
                     &turned, &small, g.strides, g.dilates, g.begin, g.end, ps_padding_zero));
  compare(&op, how);
}

void compare_weights(const Geometry& g, int groups, int inputs, int outputs, const char* expected) {
  const bool transposed = one_in(3);
  const Desc src = g.activations(groups * inputs, transposed ? g.outputs : g.inputs),
             dst = g.activations(groups * outputs, transposed ? g.inputs : g.outputs);
  const Desc weights = g.weights(groups, outputs, inputs), bias = any_layout({groups * outputs});
  const auto init = transposed ? ps_dilated_deconvolution_backward_weights_desc_init
                               : ps_dilated_convolution_backward_weights_desc_init;
  ps_convolution_desc_t op;
  OK(init(&op, transposed ? ps_deconvolution_direct : ps_convolution_auto, &src, &weights,
          one_in(4) ? nullptr : &bias, &dst, g.strides, g.dilates, g.begin, g.end,
          ps_padding_zero));
  Comparison how = kSums;
  how.expected = expected;
  compare(&op, how);
}

Geometry three_by_three(int largest_size) {
  Geometry g(0, 0, 0);
  for (int i = 0; i < 2; ++i) {
    g.kernel[i] = 3;
    g.strides[i] = 1;
    g.begin[i] = pick(0, 2);
    g.end[i] = pick(0, 2);
    g.add_axis(pick(1, largest_size));
  }
  return g;
}

Geometry one_long_axis(int kernel, int stride, int size) {
  Geometry g(0, 0, 0);
  g.kernel[0] = kernel;
  g.strides[0] = stride;
  g.begin[0] = g.end[0] = 30;
  g.add_axis(size);
  return g;
}

}  // namespace

TEST(convolution, 80) {
  const int rank = pick(1, 3), groups = one_in(3) ? pick(2, 3) : 1;
  compare_convolution(Geometry(rank, rank == 3 ? 2 : 4, rank == 1 ? 40 : 12 / rank), groups,
                      pick(1, one_in(2) ? 4 : 40), pick(1, 40), "gemm");
}

TEST(convolution_with_sums_longer_than_a_block, 6) {
  compare_convolution(Geometry(2, 2, 2), 1, pick(1000, 7000), pick(1, 9), "gemm");
}

TEST(convolution_with_more_taps_than_a_strip, 6) {
  compare_convolution(one_long_axis(pick(65, 140), 1, 90), 2, pick(1, 5), pick(2, 9), "gemm");
}

TEST(convolution_that_adds_to_dst_with_more_taps_than_a_strip, 8) {
  Geometry g = one_long_axis(pick(65, 140), 1, 90);
  if (one_in(2)) {
    g.kernel[1] = g.strides[1] = 1;
    g.add_axis(pick(1, 3));
  }
  const Desc src = g.activations(one_in(2) ? 3 : 33, g.inputs), dst = g.activations(5, g.outputs);
  const ps_convolution_desc_t op = convolution_op(g, src, dst, 1);
  ps_primitive_attr attr;
  attr.post_ops.entries.push_back({ps_sum, 1});
  compare(&op, {.of_largest = kSums.of_largest, .expected = "gemm"}, &attr);
}

TEST(depthwise_convolution_of_sliding_widths, 60) {
  Geometry g(1, 3, 4);
  g.kernel[1] = pick<int>({3, 5, 7, pick(8, 31)});
  g.strides[1] = pick(1, 2);
  g.dilates[1] = one_in(5);
  g.begin[1] = pick(0, g.kernel[1] + 1);
  g.end[1] = pick(0, g.kernel[1] + 1);
  g.add_axis(pick(1, 40));
  compare_convolution(g, one_in(5) ? pick(65, 200) : pick(2, 50), 1, 1, "depthwise");
}

TEST(depthwise_convolution, 50) {
  const int rank = pick(1, 3);
  compare_convolution(Geometry(rank, 6 - rank, 28 / rank - 4), pick(2, 70), 1, 1, "depthwise");
}

TEST(pooling, 80) {
  const int rank = pick(1, 3), channels = pick(1, 70);
  const Geometry g(rank, 6 - rank, 28 / rank - 4);
  const Desc src = g.activations(channels, g.inputs), dst = g.activations(channels, g.outputs);
  const ps_pooling_desc_t op = pooling_op(g, src, dst);
  Comparison how = op.alg_kind == ps_pooling_max ? Comparison{} : kSums;
  how.values[PS_ARG_SRC] = [] { return one_in(200) ? NAN : pick_real(-2, 2); };
  compare(&op, how);
}

TEST(winograd_convolution, 20) {
  const int groups = one_in(4) ? 2 : 1;
  compare_convolution(three_by_three(9), groups, pick(1, 20), pick(1, 40), "winograd",
                      ps_convolution_winograd);
  compare_convolution(three_by_three(22), groups, pick(1, 4), pick(1, 6), "winograd",
                      ps_convolution_winograd);
}

TEST(winograd_convolution_of_few_tiles, 8) {
  compare_convolution(three_by_three(4), 1, pick(30, 100), pick(9, 70), "winograd",
                      ps_convolution_winograd);
}

TEST(winograd_convolution_in_chunks_of_channels, 2) {
  compare_convolution(three_by_three(3), 1, pick(260, 300), pick(9, 20), "winograd",
                      ps_convolution_winograd);
}

// All terms are positive, so that each output can be held to a tolerance of its own.
TEST(winograd_keeps_an_outlier_within_its_windows, 60) {
  const Geometry g = three_by_three(one_in(2) ? 9 : 22);
  const int groups = pick(1, 2), inputs = pick(1, 24), outputs = pick(1, 36);
  const bool transposed = one_in(3);
  const Desc src = g.activations(groups * inputs, transposed ? g.outputs : g.inputs),
             dst = g.activations(groups * outputs, transposed ? g.inputs : g.outputs),
             weights = g.weights(groups, outputs, inputs);
  ps_convolution_desc_t op;
  OK((transposed ? ps_deconvolution_forward_desc_init : ps_convolution_forward_desc_init)(
      &op, ps_forward_inference, transposed ? ps_deconvolution_winograd : ps_convolution_winograd,
      &src, &weights, nullptr, &dst, g.strides, g.begin, g.end, ps_padding_zero));
  const double outlier = pick<double>({1e4, 1e8, 1e20, 3e38, INFINITY, NAN});
  const int rarity = inputs * pick<int>({1, 60});
  ps_primitive_attr attr;
  if (one_in(2)) attr.post_ops.entries.push_back({ps_sum, 1});
  compare(&op,
          {.relative = 2e-4,
           .values = {{PS_ARG_SRC, [=] { return one_in(rarity) ? outlier : pick_real(1, 2); }},
                      {PS_ARG_WEIGHTS, [] { return pick_real(0.001f, 0.002f); }},
                      {PS_ARG_DST, [] { return 1; }}},
           .expected = "winograd"},
          &attr);
}

TEST(deconvolution, 120) {
  const int rank = pick(1, 3), groups = one_in(3) ? pick(2, 3) : 1;
  compare_transposed(Geometry(rank, rank == 3 ? 2 : 4, rank == 1 ? 40 : 12 / rank), groups,
                     pick(1, one_in(2) ? 4 : 40), pick(1, 40), "gemm");
}

TEST(deconvolution_whose_kernel_is_its_stride, 60) {
  Geometry g(0, 0, 0);
  for (int i = 0, rank = pick(1, 3); i < rank; ++i) {
    g.kernel[i] = g.strides[i] = pick(1, i + 1 < rank ? 2 : 4);
    g.add_axis(g.kernel[i] * (i + 1 < rank ? pick(1, 2) : pick(8, 20)));
  }
  compare_transposed(g, one_in(5) ? 2 : 1, pick(1, 9), pick(1, one_in(2) ? 4 : 40), "gemm");
}

TEST(deconvolution_with_more_taps_than_a_strip, 12) {
  compare_transposed(one_long_axis(pick(65, 140), 1, 90), 2, pick(1, 5), pick(2, 9), "gemm");
}

TEST(deconvolution_in_row_blocks, 4) {
  compare_transposed(one_long_axis(pick(150, 200), 3, 2000), 1, 1, pick(12, 15), "gemm");
  Geometry g = one_long_axis(pick(2, 5), 2, 40);
  g.kernel[1] = 60;
  g.strides[1] = 2;
  g.add_axis(200);
  g.batch = 3;
  compare_transposed(g, 1, 1, pick(1, 3), "gemm");
}

TEST(depthwise_deconvolution, 60) {
  const int rank = pick(1, 3);
  compare_transposed(Geometry(rank, 6 - rank, 28 / rank - 4), pick(2, 70), 1, 1, "depthwise");
}

TEST(winograd_deconvolution, 20) {
  compare_transposed(three_by_three(9), one_in(4) ? 2 : 1, pick(1, 20), pick(1, 40), "winograd",
                     true);
  compare_transposed(three_by_three(22), 1, pick(1, 4), pick(1, 6), "winograd", true);
}

TEST(gradient_of_weights, 100) {
  const int rank = pick(1, 3), groups = one_in(3) ? pick(2, 3) : 1;
  compare_weights(Geometry(rank, rank == 3 ? 2 : 4, rank == 1 ? 40 : 12 / rank), groups,
                  pick(1, one_in(2) ? 4 : 40), pick(1, 60), "gemm");
}

TEST(gradient_of_weights_over_many_pixels, 6) {
  compare_weights(one_long_axis(pick(1, 3), pick(1, 2), 4500), pick(1, 2), pick(2, 5), pick(1, 7),
                  "gemm");
  compare_weights(one_long_axis(2, 1, 4500), pick(2, 9), 1, 1, "depthwise");
}

TEST(gradient_of_depthwise_weights, 40) {
  const int rank = pick(1, 3);
  compare_weights(Geometry(rank, 6 - rank, 28 / rank - 4), pick(2, 70), 1, 1, "depthwise");
}

TEST(chain, 30) {
  struct Stage {
    std::variant<ps_convolution_desc_t, ps_pooling_desc_t> op;
    std::shared_ptr<ps_primitive_attr> attr;
  };
  std::vector<Stage> stages;
  // Rows this wide fit only a few to a band.
  Shape in = {pick(1, 2), pick(1, 3), pick(14, 30), one_in(8) ? 900 : pick(14, 20)};
  for (int left = pick(2, 3); left > 0; --left) {
    Geometry g(0, 0, 0);
    for (int i = 0; i < 2; ++i) {
      g.kernel[i] = pick(1, int(std::min<int64_t>(3, in[2 + i])));
      g.strides[i] = one_in(3) ? pick(2, 3) : 1;
      g.begin[i] = pick(0, g.kernel[i] - 1);
      g.end[i] = pick(0, g.kernel[i] - 1);
      g.add_axis(int(in[2 + i]));
    }
    const bool is_dense = stages.empty() || one_in(3);
    const Shape out = g.with_spatial({in[0], is_dense ? pick(9, 20) : in[1]}, g.outputs);
    const Desc src = any_layout(in), dst = left == 1 && one_in(2)
                                               ? with_gaps(out, ps_f32, channels_last(4))
                                               : any_layout(out);
    if (is_dense || one_in(2)) {
      stages.push_back({convolution_op(g, src, dst, is_dense ? 1 : int(in[1])),
                        random_attributes(out, channels_last(4), left == 1)});
    } else {
      stages.push_back({pooling_op(g, src, dst), nullptr});
    }
    in = out;
  }
  const auto create = [&](ps_primitive_desc_t* chain, ps_engine_t engine) {
    std::vector<std::shared_ptr<ps_primitive_desc>> owners;
    std::vector<const_ps_primitive_desc_t> list;
    for (const Stage& stage : stages) {
      ps_primitive_desc_t pd;
      const void* op = std::visit([](const auto& each) -> const void* { return &each; }, stage.op);
      OK(ps_primitive_desc_create_v2(&pd, op, stage.attr.get(), engine, nullptr));
      list.push_back(owners.emplace_back(owned(pd, ps_primitive_desc_destroy)).get());
    }
    return ps_chain_primitive_desc_create(chain, int(list.size()), list.data());
  };
  compare(create, {.expected = "bands"});
}

TEST(lrn, 20) {
  const Desc data = dense_desc(random_shape(4), ps_f32, channels_last(4));
  ps_lrn_desc_t op;
  OK(ps_lrn_forward_desc_init(&op, ps_forward_inference, ps_lrn_across_channels, &data, pick(1, 9),
                              0.3f, 0.75f, 1.5f));
  compare(&op, {.relative = 2e-6});
}
