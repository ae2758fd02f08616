// GEMMs, windows and conversions in int8, and bf16 weights.
// Scales are powers of two and biases whole, so that every implementation must be exact.
#include "harness.h"
#include "primitives/selection.h"

namespace {

ps_data_type_t byte_type() { return pick<ps_data_type_t>({ps_u8, ps_s8}); }

Shape only(const Shape& shape, int axis) {
  Shape single(shape.size(), 1);
  if (axis >= 0) single[axis] = shape[axis];
  return single;
}

struct Quantizing {
  // Its parameters vary along `axis`, if that is one.
  void add(int role, ps_data_type_t type, int axis, int exponent) {
    if ((type != ps_u8 && type != ps_s8) || one_in(5)) return;
    const Desc scales = row_major_desc(only(dst, axis)),
               zeros = row_major_desc(only(dst, axis), type);
    OK(ps_primitive_attr_set_quantization(&attr, role, one_in(5) ? nullptr : &scales,
                                          role == PS_ARG_WEIGHTS || one_in(4) ? nullptr : &zeros));
    how.values[PS_ARG_SCALES + role] = [=] { return std::ldexp(1, exponent + pick(0, 1)); };
  }

  // Quantises all arguments of a GEMM. Most weights are small, so that K groups take one pass or
  // two.
  void add_all(ps_data_type_t src, ps_data_type_t result, int row_axis, int col_axis) {
    add(PS_ARG_SRC, src, row_axis, -2);
    add(PS_ARG_WEIGHTS, ps_s8, one_in(3) ? -1 : col_axis, -6);
    add(PS_ARG_DST, result, -1, 2);
    const int rarity = pick<int>({1, 10, 1000});
    how.values[PS_ARG_WEIGHTS] = [=] { return one_in(rarity) ? pick(-128, 127) : pick(-64, 64); };
    const int high = pick<int>({1, 100}), lowest = src == ps_s8 ? -128 : 0;
    how.values[PS_ARG_SRC] = [=] {
      return lowest + (one_in(high) ? pick(0, 255) : pick(100, 127));
    };
    how.values[PS_ARG_BIAS] = how.values[PS_ARG_DST] = [] { return pick(-100, 100); };
    if (one_in(4)) attr.round_mode = ps_round_down;
    if (one_in(4)) {
      attr.scale_mask = 1 << col_axis;
      attr.scales.resize(dst[col_axis]);
      for (float& scale : attr.scales) scale = pick<float>({0.5f, 0.125f});
    }
    if (one_in(4)) attr.post_ops.entries.push_back({ps_sum, 2});
    if (one_in(3))
      attr.post_ops.entries.push_back(
          {ps_eltwise, 1, pick<ps_alg_kind_t>({ps_eltwise_relu, ps_eltwise_abs})});
  }

  Shape dst;
  ps_primitive_attr attr = {};
  Comparison how = {};
};

Desc open_layout(const Shape& shape, ps_data_type_t type) {
  return named_desc(shape, type, ps_any);
}

Desc random_bias(const Shape& shape) {
  return one_in(3) ? Desc{} : row_major_desc(shape, one_in(2) ? ps_s32 : ps_f32);
}

ps_data_type_t result_type() { return pick<ps_data_type_t>({ps_f32, ps_s32, ps_u8, ps_s8}); }

struct RandomWindow {
  RandomWindow(int inputs, int outputs, int spare_padding = 0, bool is_long = false)
      : from{pick(1, 2), inputs}, to{from[0], outputs} {
    for (int i = 0, rank = is_long ? 1 : pick(1, 3); i < rank; ++i) {
      kernel[i] = pick(1, 3), strides[i] = pick(1, 2), dilates[i] = one_in(4),
      pads[i] = pick(0, kernel[i] - 1 + spare_padding);
      from.push_back(is_long ? 300 : pick(5, rank == 3 ? 5 : 9));
      to.push_back(
          (from.back() + 2 * pads[i] - (kernel[i] - 1) * (dilates[i] + 1) - 1) / strides[i] + 1);
    }
  }

  Shape from, to;
  ps_dims_t kernel = {}, strides = {}, dilates = {}, pads = {};
};

void compare_convolution(int groups, int inputs, int outputs, ps_data_type_t weights_type,
                         const char* expected) {
  const RandomWindow w(groups * inputs, groups * outputs, one_in(4) ? 3 : 0);
  const int rank = int(w.from.size());
  const bool is_bytes = weights_type == ps_s8;
  Shape filters = {groups, outputs, inputs};
  filters.insert(filters.end(), w.kernel, w.kernel + rank - 2);
  if (groups == 1) filters.erase(filters.begin());
  const auto src_type = is_bytes ? byte_type() : ps_f32;
  const auto dst_type = is_bytes ? result_type() : ps_f32;
  const Desc src =
      one_in(3) ? with_gaps(w.from, src_type, channels_last(rank)) : open_layout(w.from, src_type);
  const Desc weights = open_layout(filters, weights_type), dst = open_layout(w.to, dst_type);
  const Desc bias = is_bytes ? random_bias({w.to[1]}) : Desc{};
  ps_convolution_desc_t op;
  OK(ps_dilated_convolution_forward_desc_init(&op, ps_forward_inference, ps_convolution_auto, &src,
                                              &weights, &bias, &dst, w.strides, w.dilates, w.pads,
                                              nullptr, ps_padding_zero));
  Quantizing q{w.to};
  is_bytes ? q.add_all(src_type, dst_type, -1, 1) : void(q.how = kSums);
  q.how.expected = expected;
  compare(&op, q.how, &q.attr);
}

// A 2-D convolution of int8, with everything that is not given left to chance.
struct Int8Convolution {
  void compare_with_reference(const char* expected) const {
    Shape to = {from[0], outputs};
    for (int i = 0; i < 2; ++i) {
      const int64_t span = (kernel[i] - 1) * (dilates[i] + 1) + 1;
      to.push_back((from[2 + i] + 2 * pads[i] - span) / strides[i] + 1);
    }
    const Desc src =
        one_in(3) ? with_gaps(from, byte_type(), order) : dense_desc(from, byte_type(), order);
    const Desc weights = open_layout(is_depthwise ? Shape{outputs, 1, 1, kernel[0], kernel[1]}
                                                  : Shape{outputs, from[1], kernel[0], kernel[1]},
                                     ps_s8);
    const Desc bias = random_bias({outputs}), dst = open_layout(to, result_type());
    ps_convolution_desc_t op;
    OK(ps_dilated_convolution_forward_desc_init(&op, ps_forward_inference, algorithm, &src,
                                                &weights, &bias, &dst, strides, dilates, pads,
                                                nullptr, ps_padding_zero));
    Quantizing q{to};
    q.add_all(src.data_type, dst.data_type, -1, 1);
    q.how.expected = expected;
    compare(&op, q.how, &q.attr);
  }

  Shape from;
  int64_t outputs;
  ps_dims_t kernel, pads = {}, strides = {1, 1}, dilates = {};
  Order order = channels_last(4);
  bool is_depthwise = false;
  ps_alg_kind_t algorithm = ps_convolution_direct;
};

}  // namespace

TEST(int8_matmul, 80) {
  const int batch = pick(1, 2), rows = pick(0, 14), k = pick<int>({1, 7, 64, 300}),
            cols = pick<int>({1, 9, 32, 270});
  const Desc src = with_gaps({batch, rows, k}, byte_type(), row_major(3));
  const Desc weights = open_layout({one_in(2) ? 1 : batch, k, cols}, ps_s8);
  const Desc bias = random_bias({1, 1, cols}),
             dst = open_layout({batch, rows, cols}, result_type());
  ps_matmul_desc_t op;
  OK(ps_matmul_desc_init(&op, &src, &weights, &bias, &dst));
  Quantizing q{shape(dst)};
  q.add_all(src.data_type, dst.data_type, batch == 1 ? 1 : -1, 2);
  q.how.expected = "int8";
  compare(&op, q.how, &q.attr);
}

TEST(int8_sums_never_saturate, 4) {
  for (int k : {4, 20000}) {
    for (int weight : {127, -128}) {
      const Desc src = row_major_desc({5, k}, ps_u8), dst = row_major_desc({5, 20}, ps_s32);
      const Desc weights = one_in(2) ? open_layout({k, 20}, ps_s8) : row_major_desc({k, 20}, ps_s8);
      ps_matmul_desc_t op;
      OK(ps_matmul_desc_init(&op, &src, &weights, nullptr, &dst));
      compare(&op, {.values = {{PS_ARG_SRC, [] { return 255; }},
                               {PS_ARG_WEIGHTS, [=] { return weight; }}},
                    .expected = "int8"});
    }
  }
}

// Without VNNI, the few K groups that lie far from the zero point are corrected one by one.
TEST(int8_sums_with_outliers, 40) {
  const int k = pick<int>({16, 100, 4100}), zero = pick<int>({0, 70, 128, 255});
  const Desc src = row_major_desc({9, k}, ps_u8), weights = open_layout({k, 36}, ps_s8),
             dst = row_major_desc({9, 36}, ps_s32), zero_point = row_major_desc({1, 1}, ps_u8);
  ps_matmul_desc_t op;
  OK(ps_matmul_desc_init(&op, &src, &weights, nullptr, &dst));
  ps_primitive_attr attr;
  OK(ps_primitive_attr_set_quantization(&attr, PS_ARG_SRC, nullptr, &zero_point));
  // A narrow spread lets four products share 16 bits, and a wide one only two.
  const int rarity = pick<int>({1, 300}), spread = pick<int>({15, 50});
  const auto input = [=] {
    return one_in(spread == 15 ? 150 : 40) ? pick<int>({0, 200, 255})
                                           : std::clamp(zero + pick(-spread, spread), 0, 255);
  };
  const auto weight = [=] { return one_in(rarity) ? pick(-128, 127) : pick(-64, 64); };
  compare(&op,
          {.values = {{PS_ARG_SRC, input},
                      {PS_ARG_WEIGHTS, weight},
                      {PS_ARG_ZERO_POINTS + PS_ARG_SRC, [=] { return zero; }}},
           .expected = "int8"},
          &attr);
}

TEST(int8_sums_beyond_32_bits, 2) {
  const int k = pick(70000, 70003), cols = pick(1, 3);
  const Desc src = row_major_desc({2, k}, ps_u8), weights = open_layout({k, cols}, ps_s8),
             dst = row_major_desc({2, cols});
  ps_matmul_desc_t op;
  OK(ps_matmul_desc_init(&op, &src, &weights, nullptr, &dst));
  const Desc zero_points = row_major_desc({2, 1}, ps_u8);
  ps_primitive_attr attr;
  OK(ps_primitive_attr_set_quantization(&attr, PS_ARG_SRC, nullptr, &zero_points));
  compare(&op,
          {.values = {{PS_ARG_SRC, [] { return pick(254, 255); }},
                      {PS_ARG_WEIGHTS, [] { return pick(-128, -127); }},
                      {PS_ARG_ZERO_POINTS + PS_ARG_SRC, [] { return pick(0, 3); }}},
           .expected = "int8"},
          &attr);
}

TEST(int8_convolution, 60) {
  compare_convolution(pick<int>({1, 1, 3}), pick<int>({3, 4, 10}), pick<int>({1, 5, 34}), ps_s8,
                      "int8");
}

// A window's steps then fill several words of flags, and its taps straddle those.
TEST(int8_convolution_of_many_channels, 8) { compare_convolution(1, 100, 9, ps_s8, "int8"); }

TEST(int8_convolution_with_padding_out_of_proportion, 1) {
  const Desc src = open_layout({1, 4, 2, 2, 2}, ps_u8),
             weights = open_layout({3, 4, 1, 1, 1}, ps_s8),
             dst = open_layout({1, 3, 3, 3, 3}, ps_s32);
  const ps_dims_t far = {1 << 20, 1 << 20, 1 << 20};
  ps_convolution_desc_t op;
  OK(ps_convolution_forward_desc_init(&op, ps_forward_inference, ps_convolution_auto, &src,
                                      &weights, nullptr, &dst, far, far, nullptr, ps_padding_zero));
  const Request request(family_of(ps_convolution), &op, nullptr, nullptr);
  CHECK(choose_best(request)->scratchpad_size() < 1 << 20);
}

TEST(int8_depthwise_convolution, 20) {
  compare_convolution(pick<int>({3, 40, 260}), 1, 1, ps_s8, "depthwise_int8");
}

TEST(int8_depthwise_convolution_of_wide_images_and_windows, 16) {
  const int channels = pick<int>({4, 19, 48}), height = pick<int>({1, 3, 5, 7});
  Int8Convolution{.from = {1, channels, height + pick(0, 3), pick<int>({14, 50, 270})},
                  .outputs = channels,
                  .kernel = {height, pick<int>({3, 5, 7})},
                  .pads = {pick(0, 2), pick(0, 4)},
                  .strides = {pick(1, 2), pick(1, 3)},
                  .dilates = {0, one_in(4)},
                  .is_depthwise = true}
      .compare_with_reference("depthwise_int8");
}

TEST(int8_convolution_of_planes, 24) {
  const int width = pick<int>({3, 4, 7});
  Int8Convolution{.from = {pick(1, 2), pick(1, 3), pick(5, 9), pick(7, 24)},
                  .outputs = pick<int>({8, 40}),
                  .kernel = {pick(1, 3), width},
                  .pads = {pick(0, 1), one_in(2) ? width / 2 : 0},
                  .strides = {pick(1, 2), pick(1, 4)},
                  .dilates = {one_in(4), 0},
                  .order = row_major(4)}
      .compare_with_reference("int8");
}

TEST(int8_convolution_in_tall_strips, 8) {
  Int8Convolution{.from = {1, pick<int>({8, 12}), pick(30, 40), pick(30, 40)},
                  .outputs = pick<int>({16, 24, 40}),
                  .kernel = {1, 1},
                  .strides = {1, pick(1, 2)}}
      .compare_with_reference("int8");
}

TEST(int8_winograd, 24) {
  const int inputs = pick<int>({3, 20, 64, 200});
  Int8Convolution{
      .from = {pick(1, 2), inputs, pick(3, 6), inputs == 3 ? pick(130, 140) : pick(3, 10)},
      .outputs = pick<int>({5, 36}),
      .kernel = {3, 3},
      .pads = {pick(0, 2), pick(0, 2)},
      .algorithm = ps_convolution_winograd}
      .compare_with_reference("int8_winograd");
}

// Alike everywhere, the extremes give the largest sums. Mixed, they give the largest transforms.
TEST(int8_winograd_is_exact_at_the_extremes, 1) {
  const Desc src = open_layout({1, 260, 6, 6}, ps_u8), weights = open_layout({2, 260, 3, 3}, ps_s8),
             dst = open_layout({1, 2, 4, 4}, ps_s32);
  const ps_dims_t strides = {1, 1}, pads = {};
  ps_convolution_desc_t op;
  OK(ps_convolution_forward_desc_init(&op, ps_forward_inference, ps_convolution_winograd, &src,
                                      &weights, nullptr, &dst, strides, pads, nullptr,
                                      ps_padding_zero));
  for (const std::vector<int>& inputs : {std::vector{0}, {255}, {0, 255}}) {
    for (const std::vector<int>& filters : {std::vector{-128}, {127}, {-128, 127}}) {
      compare(&op, {.values = {{PS_ARG_SRC, [=] { return pick(inputs); }},
                               {PS_ARG_WEIGHTS, [=] { return pick(filters); }}},
                    .expected = "int8_winograd"});
    }
  }
}

TEST(int8_inner_product, 20) {
  Shape from = {pick(1, 6), pick(1, 9)};
  from.resize(pick(2, 5), 2);
  Shape filters = from;
  filters[0] = pick(1, 20);
  const Desc src = open_layout(from, byte_type()), weights = open_layout(filters, ps_s8);
  const Desc bias = random_bias({filters[0]}),
             dst = open_layout({from[0], filters[0]}, result_type());
  ps_inner_product_desc_t op;
  OK(ps_inner_product_forward_desc_init(&op, ps_forward_inference, &src, &weights, &bias, &dst));
  Quantizing q{shape(dst)};
  q.add_all(src.data_type, dst.data_type, -1, 1);
  compare(&op, q.how, &q.attr);
}

TEST(int8_pooling, 40) {
  const int channels = pick<int>({1, 11, 40});
  RandomWindow w(channels, channels);
  if (one_in(8)) w = RandomWindow(channels, channels, 0, true);
  const Desc src = open_layout(w.from, byte_type()), dst = open_layout(w.to, byte_type());
  ps_pooling_desc_t op;
  OK(ps_dilated_pooling_forward_desc_init(
      &op, ps_forward_inference, pick(family_of(ps_pooling).algorithms), &src, &dst, w.strides,
      w.kernel, w.dilates, w.pads, nullptr, ps_padding_zero));
  Quantizing q{w.to};
  q.add(PS_ARG_SRC, src.data_type, -1, -1);
  q.add(PS_ARG_DST, dst.data_type, -1, -1);
  compare(&op, q.how, &q.attr);
}

TEST(int8_binary, 40) {
  const Shape shape = random_shape(3);
  const auto type = one_in(4) ? ps_f32 : byte_type();
  const Desc a = random_layout(shape, type), b = random_layout(with_some_ones(shape), type);
  const Desc dst = dense_desc(shape, one_in(4) ? ps_f32 : byte_type(), random_order(3));
  ps_binary_desc_t op;
  OK(ps_binary_desc_init(&op, pick<ps_alg_kind_t>({ps_binary_add, ps_binary_mul}), &a, &b, &dst));
  Quantizing q{shape};
  q.add(PS_ARG_SRC_0, type, -1, -3);
  q.add(PS_ARG_SRC_1, type, -1, -2);
  q.add(PS_ARG_DST, dst.data_type, -1, -2);
  if (type == ps_f32)
    q.how.values[PS_ARG_SRC_0] = [] { return pick<double>({NAN, 1e30, -INFINITY, 0.5}); };
  compare(&op, q.how, &q.attr);
}

TEST(int8_gates_for_each_channel, 20) {
  const Shape shape = {pick(1, 2), pick<int>({3, 150}), pick<int>({5, 32})},
              gates = {shape[0], 1, shape[2]};
  const auto type = byte_type();
  const Desc image = row_major_desc(shape, type), gate = row_major_desc(gates, type),
             dst = row_major_desc(shape, one_in(4) ? ps_f32 : byte_type());
  const bool is_first = one_in(2);
  ps_binary_desc_t op;
  OK(ps_binary_desc_init(&op, ps_binary_mul, is_first ? &gate : &image, is_first ? &image : &gate,
                         &dst));
  Quantizing q{shape};
  q.add(PS_ARG_SRC_0, type, -1, -3);
  q.add(PS_ARG_SRC_1, type, -1, -5);
  q.add(PS_ARG_DST, dst.data_type, -1, -2);
  compare(&op, q.how, &q.attr);
}

TEST(int8_residual_sum, 30) {
  const Shape shape = {pick(1, 3), pick<int>({1, 20, 67, 5000})};
  const Desc src = row_major_desc(shape, ps_u8), dst = row_major_desc(shape, byte_type());
  ps_binary_desc_t op;
  OK(ps_binary_desc_init(&op, ps_binary_add, &src, &src, &dst));
  Quantizing q{shape};
  q.add(PS_ARG_SRC_0, ps_u8, -1, pick<int>({-3, -3, 10}));
  q.add(PS_ARG_SRC_1, ps_u8, -1, -2);
  q.add(PS_ARG_DST, dst.data_type, -1, -2);
  compare(&op, q.how, &q.attr);
}

TEST(int8_results_that_overflow_or_are_nan, 10) {
  const Desc src = row_major_desc({9, 4}, ps_u8), weights = open_layout({4, 50}, ps_s8),
             bias = row_major_desc({1, 50}), dst = row_major_desc({9, 50}, byte_type());
  ps_matmul_desc_t op;
  OK(ps_matmul_desc_init(&op, &src, &weights, &bias, &dst));
  Quantizing q{shape(dst)};
  q.add(PS_ARG_DST, dst.data_type, -1, 2);
  q.how.values[PS_ARG_BIAS] = [] {
    return pick<double>({NAN, INFINITY, -INFINITY, 1e30, -1e30, 0});
  };
  q.how.expected = "int8";
  compare(&op, q.how, &q.attr);
}

TEST(int8_indices, 12) {
  const int count = pick<int>({0, 5, 200, 70001}), entries = one_in(4) ? 300 : 256;
  const auto type = one_in(4) ? ps_f32 : byte_type();
  const Desc table = row_major_desc({entries}, type), indices = row_major_desc({count}, ps_u8),
             dst = row_major_desc({count}, type);
  ps_gather_desc_t op;
  OK(ps_gather_desc_init(&op, &table, &indices, &dst, 0));
  compare(&op, {.values = {{PS_ARG_SRC, [] { return pick(0, 127); }},
                           {PS_ARG_SRC_1, [] { return pick(0, 255); }}}});
}

TEST(dynamic_quantization, 40) {
  const Shape shape = random_shape(3);
  Shape scales = shape;
  std::fill(scales.begin() + pick(0, 2), scales.end(), 1);
  const Desc src = row_major_desc(shape), dst = open_layout(shape, ps_u8),
             each = any_layout(scales);
  ps_dynamic_quantization_desc_t op;
  OK(ps_dynamic_quantization_desc_init(&op, &src, &dst, &each));
  const float low = pick<float>({-3, 0, 1}), high = pick<float>({0, 5});
  compare(&op, {.values = {{PS_ARG_SRC, [=] { return pick_real(low, low + high); }}}});
}

TEST(dynamic_quantization_of_what_is_not_finite, 12) {
  const Desc src = row_major_desc({6, 37}), dst = open_layout({6, 37}, ps_u8),
             each = any_layout({6, 1});
  ps_dynamic_quantization_desc_t op;
  OK(ps_dynamic_quantization_desc_init(&op, &src, &dst, &each));
  const auto value = [] {
    return one_in(40) ? pick<double>({NAN, -NAN, INFINITY, -0.0}) : pick_real(-2, 2);
  };
  compare(&op, {.values = {{PS_ARG_SRC, value}}});
}

TEST(bf16_weights, 20) {
  compare_convolution(pick(1, 2), pick<int>({3, 40}), pick<int>({5, 70}), ps_bf16, "gemm");
  const int batch = pick(1, 2), rows = pick(1, 14), k = pick<int>({1, 33, 4000}),
            cols = pick(1, 70);
  const Desc src = row_major_desc({batch, rows, k}), dst = row_major_desc({batch, rows, cols});
  const Desc weights = open_layout({batch, k, cols}, one_in(2) ? ps_bf16 : ps_f16);
  ps_matmul_desc_t op;
  OK(ps_matmul_desc_init(&op, &src, &weights, nullptr, &dst));
  compare(&op, kSums);
}
