// Recurrent layers.
#include "core/attributes.h"
#include "harness.h"

namespace {

struct Problem {
  ps_alg_kind_t kind = pick<ps_alg_kind_t>(
      {ps_vanilla_rnn, ps_vanilla_lstm, ps_vanilla_gru, ps_gru_linear_before_reset});
  int direction = pick(0, 3), layers = pick(1, 2);
  int steps = one_in(15) ? 0 : pick(1, 3), batch = one_in(15) ? 0 : pick(1, 9);
  int hidden = pick(1, 36), inputs = layers > 1 ? hidden : pick(1, 20);
  int carried = steps <= 1 && kind != ps_vanilla_gru && one_in(2) ? pick(1, 20) : hidden;
};

// In the order of the API.
enum { kSrc, kFirst, kInputWeights, kStateWeights, kBias, kDst, kLast };

struct Layer : Problem {
  explicit Layer(const Problem& problem) : Problem(problem) {
    const auto f = pick<ps_alg_kind_t>({ps_eltwise_relu, ps_eltwise_tanh, ps_eltwise_logistic});
    OK(ps_rnn_cell_desc_init(&cell, kind, f, 0, 0, 0));
    const int g = ps_rnn_cell_get_gates_count(&cell), s = ps_rnn_cell_get_states_count(&cell);
    const int d = direction >= ps_bidirectional_concat ? 2 : 1;
    shapes = {{steps, batch, inputs},
              {layers, d, s, batch, carried},
              {layers, d, inputs, g, hidden},
              {layers, d, carried, g, hidden},
              {layers, d, g + (kind == ps_gru_linear_before_reset), hidden},
              {steps, batch, direction == ps_bidirectional_concat ? 2 * hidden : hidden},
              {layers, d, s, batch, hidden}};
    for (int optional : {kFirst, kBias, kLast}) {
      if (one_in(3)) shapes[optional].clear();
    }
  }

  Desc layout(int tensor, ps_data_type_t type = ps_f32, bool is_gradient = false) const {
    const Shape& shape = shapes[tensor];
    if (shape.empty() || one_in(3)) return named_desc(shape, type, ps_any);
    const bool is_weights = tensor == kInputWeights || tensor == kStateWeights;
    if (tensor == kBias || (is_weights && is_gradient))
      return with_gaps(shape, type, row_major(int(shape.size())));
    if (is_weights) return named_desc(shape, type, one_in(2) ? ps_ldigo : ps_ldgoi);
    return with_gaps(shape, type, random_order(int(shape.size())));
  }

  ps_rnn_desc_t forward(ps_prop_kind_t prop_kind,
                        std::array<ps_data_type_t, 7> types = {ps_f32, ps_f32, ps_f32, ps_f32,
                                                               ps_f32, ps_f32, ps_f32}) const {
    Desc x[7];
    for (int i = 0; i < 7; ++i) x[i] = layout(i, types[i]);
    ps_rnn_desc_t op;
    OK(ps_rnn_forward_desc_init(&op, prop_kind, &cell, ps_rnn_direction_t(direction), x, x + 1,
                                x + 2, x + 3, x + 4, x + 5, x + 6));
    return op;
  }

  ps_rnn_desc_t backward() const {
    Desc x[7], d[7];
    for (int i = 0; i < 7; ++i) x[i] = layout(i), d[i] = layout(i, ps_f32, true);
    ps_rnn_desc_t op;
    OK(ps_rnn_backward_desc_init(&op, ps_backward, &cell, ps_rnn_direction_t(direction), x, x + 1,
                                 x + 2, x + 3, x + 4, x + 5, x + 6, d, d + 1, d + 2, d + 3, d + 4,
                                 d + 5, d + 6));
    return op;
  }

  // Weights of the usual size, since larger ones would let each step magnify the roundings.
  Comparison comparison() const {
    Comparison how = kSums;
    const auto weight = [bound = 1 / std::sqrt(float(hidden))] { return pick_real(-bound, bound); };
    how.values = {{PS_ARG_WEIGHTS_LAYER, weight}, {PS_ARG_WEIGHTS_ITER, weight}};
    how.expected = "gemm";
    return how;
  }

  ps_rnn_cell_desc_t cell;
  std::vector<Shape> shapes;
};

void compare_both_passes(const Problem& problem) {
  const Layer layer(problem);
  const ps_rnn_desc_t forward =
      layer.forward(one_in(2) ? ps_forward_training : ps_forward_inference);
  const ps_rnn_desc_t backward = layer.backward();
  Comparison how = layer.comparison();
  compare(&forward, how);
  how.values[PS_ARG_WORKSPACE] = [] { return pick_real(-0.2f, 1); };
  compare(&backward, how);
}

}  // namespace

TEST(rnn, 60) { compare_both_passes({}); }

TEST(rnn_of_several_blocks, 3) {
  compare_both_passes(
      {.layers = 1, .steps = 2, .batch = pick(1, 2), .hidden = pick(130, 170), .inputs = 3});
  compare_both_passes({.steps = pick(30, 40), .batch = 9, .hidden = pick(1, 6)});
}

TEST(rnn_whose_threads_share_out_the_samples, 4) {
  const Layer layer({.layers = 1, .steps = 3, .batch = pick(40, 50), .hidden = 70, .inputs = 2});
  const ps_rnn_desc_t op = layer.forward(one_in(2) ? ps_forward_training : ps_forward_inference);
  compare(&op, layer.comparison());
}

TEST(rnn_in_int8, 20) {
  const Layer layer({.kind = ps_vanilla_lstm});
  const ps_data_type_t state = one_in(2) ? ps_u8 : ps_f32, dst = one_in(2) ? ps_u8 : ps_f32;
  const ps_rnn_desc_t op =
      layer.forward(ps_forward_inference, {ps_u8, state, ps_s8, ps_s8, ps_f32, dst, state});
  std::vector<float> scales(one_in(2) ? 1 : 4 * layer.hidden);
  for (float& scale : scales) scale = pick_real(1000, 3000);
  ps_primitive_attr attr;
  OK(ps_primitive_attr_set_rnn_data_qparams(&attr, 100, pick_real(120, 135)));
  OK(ps_primitive_attr_set_rnn_weights_qparams(&attr, int(scales.size()), scales.size() > 1 ? 3 : 0,
                                               scales.data()));
  // A value at a tie may go to either code, which is a hundredth of 1 or more of the codes' range.
  compare(&op, {.of_largest = 0.0101, .expected = "gemm"}, &attr);
}

TEST(rnn_binds_its_tensors_in_the_order_of_the_api, 10) {
  const Layer layer({.steps = 2, .batch = 3, .hidden = 5, .inputs = 5});
  const ps_rnn_desc_t op = layer.backward();
  ps_primitive_desc_t created;
  OK(ps_primitive_desc_create(&created, &op, make_engine(1).get(), nullptr));
  const auto pd = owned(created, ps_primitive_desc_destroy);
  const auto query = [&](ps_query_t what, int index) {
    return ps_primitive_desc_query_pd(created, what, index);
  };
  const auto check_order = [&](ps_query_t what, std::initializer_list<int> roles) {
    int index = 0;
    for (int role : roles) {
      if (const auto wanted = query(ps_query_exec_arg_pd, role))
        CHECK(query(what, index++) == wanted);
    }
    CHECK(index >= 2 && !query(what, index));
  };
  check_order(ps_query_input_pd,
              {PS_ARG_SRC_LAYER, PS_ARG_SRC_ITER, PS_ARG_WEIGHTS_LAYER, PS_ARG_WEIGHTS_ITER,
               PS_ARG_BIAS, PS_ARG_DST_LAYER, PS_ARG_DST_ITER, PS_ARG_DIFF_DST_LAYER,
               PS_ARG_DIFF_DST_ITER, PS_ARG_WORKSPACE});
  check_order(ps_query_output_pd,
              {PS_ARG_DIFF_SRC_LAYER, PS_ARG_DIFF_SRC_ITER, PS_ARG_DIFF_WEIGHTS_LAYER,
               PS_ARG_DIFF_WEIGHTS_ITER, PS_ARG_DIFF_BIAS});
  check_order(ps_query_weights_pd, {PS_ARG_WEIGHTS_LAYER, PS_ARG_WEIGHTS_ITER, PS_ARG_BIAS});
}

TEST(rnn_cells, 1) {
  ps_rnn_cell_desc_t cell;
  OK(ps_rnn_cell_desc_init(&cell, ps_vanilla_lstm, ps_alg_kind_undef, ps_rnn_cell_with_clipping, 2,
                           3));
  CHECK(ps_rnn_cell_get_gates_count(&cell) == 4 && ps_rnn_cell_get_states_count(&cell) == 2);
  CHECK(cell.alpha == 0 && cell.clipping == 3 && ps_rnn_cell_get_gates_count(nullptr) == 0);
  FAILS(ps_rnn_cell_desc_init(&cell, ps_vanilla_rnn, ps_eltwise_elu, 0, 0, 0),
        ps_invalid_arguments);
  FAILS(ps_rnn_cell_desc_init(&cell, ps_eltwise_relu, ps_eltwise_relu, 0, 0, 0),
        ps_invalid_arguments);
  FAILS(ps_rnn_cell_desc_init(nullptr, ps_vanilla_gru, ps_alg_kind_undef, 0, 0, 0),
        ps_invalid_arguments);
}

TEST(an_rnn_refuses_what_it_would_not_compute, 1) {
  const Desc data = any_layout({2, 1, 3}), weights = any_layout({1, 1, 3, 1, 3});
  for (unsigned flags : {ps_rnn_cell_with_relu, ps_rnn_cell_with_clipping}) {
    for (float value : {0.f, 0.5f}) {
      ps_rnn_cell_desc_t cell;
      ps_rnn_desc_t op;
      OK(ps_rnn_cell_desc_init(&cell, ps_vanilla_rnn, ps_eltwise_relu, flags, value, value));
      FAILS(ps_rnn_forward_desc_init(&op, ps_forward_inference, &cell, ps_unidirectional_left2right,
                                     &data, nullptr, &weights, &weights, nullptr, &data, nullptr),
            value == 0 ? ps_success : ps_unimplemented);
    }
  }
}
