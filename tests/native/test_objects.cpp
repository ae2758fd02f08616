// The object model: descriptors, queries, attributes, streams and plans.
#include "harness.h"

namespace {

std::shared_ptr<ps_primitive_desc> best(const_ps_op_desc_t op) {
  ps_primitive_desc_t pd;
  OK(ps_primitive_desc_create(&pd, op, make_engine(1).get(), nullptr));
  return owned(pd, ps_primitive_desc_destroy);
}

// y = 2 x + 1, on three values.
std::shared_ptr<ps_primitive_desc> linear() {
  const Desc data = row_major_desc({3});
  ps_eltwise_desc_t op;
  OK(ps_eltwise_forward_desc_init(&op, ps_forward_inference, ps_eltwise_linear, &data, 2, 1));
  return best(&op);
}

std::shared_ptr<ps_primitive> bound(const_ps_primitive_desc_t pd,
                                    std::vector<ps_primitive_at_t> inputs,
                                    const_ps_primitive_t output) {
  ps_primitive_t primitive;
  OK(ps_primitive_create(&primitive, pd, inputs.data(), &output));
  return owned(primitive, ps_primitive_destroy);
}

std::shared_ptr<ps_stream> make_stream(ps_stream_kind_t kind) {
  ps_stream_t stream;
  OK(ps_stream_create(&stream, kind));
  return owned(stream, ps_stream_destroy);
}

}  // namespace

TEST(blocked_memory_is_padded_with_zeros, 1) {
  const ps_dims_t dims = {1, 3, 1, 2};
  Desc desc;
  OK(ps_memory_desc_init(&desc, 4, dims, ps_f32, ps_nChw8c));
  const auto engine = make_engine(1);
  CHECK(ps_memory_primitive_desc_get_size(memory_pd(desc, engine.get()).get()) ==
        16 * sizeof(float));
  std::vector<float> data(16, 7);
  make_memory(desc, data.data());
  CHECK((data == std::vector<float>{7, 7, 7, 0, 0, 0, 0, 0, 7, 7, 7, 0, 0, 0, 0, 0}));
}

TEST(memories_are_equal_by_layout_not_by_name, 1) {
  const auto engine = make_engine(1);
  const auto pd = [&](ps_memory_format_t format) {
    return memory_pd(named_desc({2, 3, 4, 5}, ps_f32, format), engine.get());
  };
  CHECK(ps_memory_primitive_desc_equal(pd(ps_nchw).get(), pd(ps_oihw).get()));
  CHECK(!ps_memory_primitive_desc_equal(pd(ps_nchw).get(), pd(ps_nhwc).get()));
}

TEST(bad_descriptors_give_a_status, 1) {
  Desc desc;
  const ps_dims_t negative = {-1}, huge = {1 << 30, 1 << 30, 1 << 30, 1 << 30};
  FAILS(ps_memory_desc_init(&desc, 1, negative, ps_f32, ps_x), ps_invalid_arguments);
  FAILS(ps_memory_desc_init(&desc, 4, huge, ps_f32, ps_nchw), ps_invalid_arguments);
  FAILS(ps_memory_desc_init(&desc, 1, huge, ps_f32, ps_nchw), ps_invalid_arguments);
  FAILS(ps_memory_desc_init(&desc, 13, huge, ps_f32, ps_any), ps_invalid_arguments);
  FAILS(ps_memory_desc_init(&desc, 1, huge, ps_data_type_t(3), ps_x), ps_invalid_arguments);
  FAILS(ps_memory_desc_init(nullptr, 1, huge, ps_f32, ps_x), ps_invalid_arguments);
  const Desc a = any_layout({2, 3}), c = any_layout({2, 2});
  ps_matmul_desc_t op;
  FAILS(ps_matmul_desc_init(&op, &a, &a, nullptr, &c), ps_invalid_arguments);
  CHECK(std::string(ps_last_error()) ==
        "src f32 2x3 times weights f32 2x3 does not give dst f32 2x2");
  ps_engine_t engine;
  FAILS(ps_engine_create(&engine, ps_cpu, 1), ps_invalid_arguments);
  FAILS(ps_set_verbose(3), ps_invalid_arguments);
  OK(ps_primitive_destroy(nullptr));
}

TEST(queries_describe_the_chosen_implementation, 1) {
  const Desc src = any_layout({1, 3, 9, 9}), weights = any_layout({8, 3, 1, 1}),
             dst = any_layout({1, 8, 9, 9});
  const ps_dims_t ones = {1, 1}, zeros = {};
  ps_convolution_desc_t op;
  OK(ps_convolution_forward_desc_init(&op, ps_forward_inference, ps_convolution_auto, &src,
                                      &weights, nullptr, &dst, ones, zeros, nullptr,
                                      ps_padding_zero));
  ps_primitive_desc_t pd;
  OK(ps_primitive_desc_clone(&pd, best(&op).get()));
  const auto owner = owned(pd, ps_primitive_desc_destroy);
  CHECK(ps_primitive_desc_query_s32(pd, ps_query_num_of_inputs_s32, 0) == 2);
  CHECK(ps_primitive_desc_query_s32(pd, ps_query_num_of_outputs_s32, 0) == 1);
  const Desc* chosen =
      ps_primitive_desc_query_memory_d(ps_primitive_desc_query_pd(pd, ps_query_src_pd, 0));
  CHECK(same_layout(*chosen, named_desc(shape(src), ps_f32, ps_nhwc)));
  CHECK(chosen->format == ps_nhwc);
  const ps_convolution_desc_t* resolved;
  OK(ps_primitive_desc_query(pd, ps_query_convolution_d, 0, &resolved));
  CHECK(resolved->alg_kind == ps_convolution_direct);
  const void* unused;
  FAILS(ps_primitive_desc_query(pd, ps_query_weights_pd, 1, &unused), ps_not_required);
  FAILS(ps_primitive_desc_query(pd, ps_query_pooling_d, 0, &unused), ps_unimplemented);
}

TEST(an_iterator_ends, 1) {
  ps_primitive_desc_iterator_t iterator;
  OK(ps_primitive_desc_iterator_create_from(&iterator, linear().get()));
  const auto owner = owned(iterator, ps_primitive_desc_iterator_destroy);
  while (ps_primitive_desc_iterator_next(iterator) == ps_success) continue;
  FAILS(ps_primitive_desc_iterator_next(iterator), ps_iterator_ends);
  CHECK(ps_primitive_desc_iterator_fetch(iterator) == nullptr);
}

TEST(post_ops_hold_four_and_give_them_back, 1) {
  ps_post_ops_t chain;
  OK(ps_post_ops_create(&chain));
  const auto owner = owned(chain, ps_post_ops_destroy);
  for (int i = 0; i < 4; ++i) OK(ps_post_ops_append_sum(chain, float(i)));
  FAILS(ps_post_ops_append_sum(chain, 1), ps_out_of_memory);
  float scale, alpha;
  ps_alg_kind_t alg;
  OK(ps_post_ops_get_params_sum(chain, 3, &scale));
  CHECK(scale == 3 && ps_post_ops_get_kind(chain, 4) == ps_undefined_primitive);
  FAILS(ps_post_ops_get_params_eltwise(chain, 0, &scale, &alg, &alpha, &alpha),
        ps_invalid_arguments);
}

TEST(a_reorder_scales_rounds_and_saturates, 1) {
  std::vector<float> x = {1.25f, 1.75f, -1.25f, 100};
  const Desc from = row_major_desc({4}), to = row_major_desc({4}, ps_s8);
  const std::map<ps_round_mode_t, std::vector<int8_t>> expected = {
      {ps_round_nearest, {2, 4, -2, 127}}, {ps_round_down, {2, 3, -3, 127}}};
  for (const auto& [mode, values] : expected) {
    ps_primitive_attr_t attr;
    OK(ps_primitive_attr_create(&attr));
    const auto attr_owner = owned(attr, ps_primitive_attr_destroy);
    const float two = 2;
    OK(ps_primitive_attr_set_output_scales(attr, 1, 0, &two));
    OK(ps_primitive_attr_set_int_output_round_mode(attr, mode));
    const auto engine = make_engine(1);
    ps_primitive_desc_t pd;
    OK(ps_reorder_primitive_desc_create_v2(&pd, memory_pd(from, engine.get()).get(),
                                           memory_pd(to, engine.get()).get(), attr));
    std::vector<int8_t> y(4);
    const auto src = make_memory(from, x.data()), dst = make_memory(to, y.data());
    const auto reorder =
        bound(owned(pd, ps_primitive_desc_destroy).get(), {{src.get(), 0}}, dst.get());
    ps_primitive_t list[] = {reorder.get()};
    OK(ps_stream_submit(make_stream(ps_eager).get(), 1, list, nullptr));
    CHECK(y == values);
  }
}

TEST(streams_submit_wait_and_rerun, 1) {
  for (ps_stream_kind_t kind : {ps_eager, ps_lazy}) {
    std::vector<float> x = {1, 2, 3}, other = {0, 0, -1}, y(3), z(3);
    const Desc desc = row_major_desc({3});
    const auto src = make_memory(desc, x.data()), middle = make_memory(desc, y.data()),
               dst = make_memory(desc, z.data());
    const auto first = bound(linear().get(), {ps_primitive_at(src.get(), 0)}, middle.get());
    const auto second = bound(linear().get(), {ps_primitive_at(first.get(), 0)}, dst.get());
    ps_primitive_t list[] = {first.get(), second.get()};
    const auto stream = make_stream(kind);
    OK(ps_stream_submit(stream.get(), 2, list, nullptr));
    CHECK(z[0] == (kind == ps_eager ? 7 : 0));
    FAILS(ps_stream_rerun(stream.get(), nullptr), ps_invalid_arguments);
    OK(ps_stream_wait(stream.get(), 1, nullptr));
    CHECK((z == std::vector<float>{7, 11, 15}));
    FAILS(ps_stream_submit(stream.get(), 2, list, nullptr), ps_invalid_arguments);
    OK(ps_memory_set_data_handle(src.get(), other.data()));
    OK(ps_stream_rerun(stream.get(), nullptr));
    FAILS(ps_stream_rerun(stream.get(), nullptr), ps_invalid_arguments);
    OK(ps_stream_wait(stream.get(), 1, nullptr));
    CHECK((z == std::vector<float>{3, 3, -1}));
  }
}

TEST(a_stream_reports_the_primitive_that_failed, 1) {
  const Desc table = row_major_desc({2}), indices = row_major_desc({1}, ps_s32),
             result = row_major_desc({1});
  float values[2] = {}, found = 5;
  int index = 2;
  ps_gather_desc_t op;
  OK(ps_gather_desc_init(&op, &table, &indices, &result, 0));
  const auto src = make_memory(table, values), which = make_memory(indices, &index),
             dst = make_memory(result, &found);
  const auto gather = bound(best(&op).get(), {{src.get(), 0}, {which.get(), 0}}, dst.get());
  ps_primitive_t list[] = {gather.get()}, failed = nullptr;
  FAILS(ps_stream_submit(make_stream(ps_eager).get(), 1, list, &failed), ps_invalid_arguments);
  CHECK(failed == gather.get() && found == 5);
}

TEST(an_argument_list_is_checked, 1) {
  float data[4] = {};
  const auto fitting = make_memory(row_major_desc({3}), data),
             longer = make_memory(row_major_desc({4}), data);
  const auto primitive = bound(linear().get(), {{fitting.get(), 0}}, fitting.get());
  const auto run = [&](std::vector<ps_exec_arg_t> args) {
    return ps_primitive_execute(primitive.get(), make_stream(ps_eager).get(), int(args.size()),
                                args.data());
  };
  const ps_exec_arg_t src{PS_ARG_SRC, fitting.get()}, dst{PS_ARG_DST, fitting.get()};
  FAILS(run({src}), ps_invalid_arguments);
  FAILS(run({src, src, dst}), ps_invalid_arguments);
  FAILS(run({src, {PS_ARG_DST, longer.get()}}), ps_invalid_arguments);
  OK(run({dst, {PS_ARG_BIAS, longer.get()}, {PS_ARG_SRC, nullptr}, src}));
  CHECK(data[2] == 1 && data[3] == 0);
}

TEST(a_plan_runs_on_the_buffers_of_each_call, 1) {
  ps_primitive_t step;
  OK(ps_primitive_create(&step, linear().get(), nullptr, nullptr));
  const const_ps_primitive_t steps[] = {step, step};
  const ps_binding_t bindings[] = {
      {0, PS_ARG_SRC, 0, 0}, {0, PS_ARG_DST, 1, 0}, {1, PS_ARG_SRC, 1, 0}, {1, PS_ARG_DST, 1, 12}};
  ps_plan_t plan;
  FAILS(ps_plan_create(&plan, 2, steps, 3, bindings), ps_invalid_arguments);
  OK(ps_plan_create(&plan, 2, steps, 4, bindings));
  const auto owner = owned(plan, ps_plan_destroy);
  OK(ps_primitive_destroy(step));
  std::vector<float> x = {1, 2, 3}, y(6);
  void* const buffers[] = {x.data(), y.data()};
  const auto scratchpad = guarded(ps_plan_get_scratchpad_size(plan));
  FAILS(ps_plan_run(plan, 1, buffers, scratchpad.get(), nullptr, nullptr), ps_invalid_arguments);
  OK(ps_plan_run(plan, 2, buffers, scratchpad.get(), nullptr, nullptr));
  CHECK((y == std::vector<float>{3, 5, 7, 7, 11, 15}));
  CHECK(ps_plan_get_buffer_size(plan, 0) == 12 && ps_plan_get_buffer_size(plan, 1) == 24);

  std::ranges::fill(y, 0);
  size_t next = 0;
  OK(ps_plan_run_slice(plan, 2, buffers, scratchpad.get(), nullptr, 0, &next));
  CHECK((next == 1 && y == std::vector<float>{3, 5, 7, 0, 0, 0}));
  OK(ps_plan_run_slice(plan, 2, buffers, scratchpad.get(), nullptr, 0, &next));
  CHECK((next == 2 && y == std::vector<float>{3, 5, 7, 7, 11, 15}));
}

TEST(a_view_is_a_window_on_its_memory, 1) {
  const auto engine = make_engine(1);
  const Desc whole = named_desc({1, 19, 1, 2}, ps_f32, ps_nChw8c),
             part = row_major_desc({1, 3, 1, 1});
  const auto whole_pd = memory_pd(whole, engine.get());
  ps_primitive_desc_t pd;
  const auto view_at = [&](int channels, int first, int column) {
    const ps_dims_t dims = {1, channels, 1, 1}, offsets = {0, first, 0, column};
    return ps_view_primitive_desc_create(&pd, whole_pd.get(), dims, offsets);
  };
  FAILS(view_at(3, 8, 2), ps_invalid_arguments);
  FAILS(view_at(3, -8, 0), ps_invalid_arguments);
  FAILS(view_at(3, 4, 0), ps_unimplemented);
  FAILS(view_at(9, 0, 0), ps_unimplemented);
  OK(view_at(3, 8, 1));
  const auto view_pd = owned(pd, ps_primitive_desc_destroy);
  CHECK(ps_memory_primitive_desc_equal(ps_primitive_desc_query_pd(pd, ps_query_src_pd, 0),
                                       whole_pd.get()));
  OK(ps_reorder_primitive_desc_create(&pd, memory_pd(part, engine.get()).get(),
                                      ps_primitive_desc_query_pd(pd, ps_query_dst_pd, 0)));
  const auto reorder_pd = owned(pd, ps_primitive_desc_destroy);

  std::vector<float> x = {1, 2, 3}, y(48);
  const auto src = make_memory(part, x.data()), dst = make_memory(whole, y.data());
  const auto view = bound(view_pd.get(), {{dst.get(), 0}}, nullptr);
  FAILS(ps_memory_set_data_handle(view.get(), x.data()), ps_invalid_arguments);
  std::vector<float> expected(48, 7);
  std::ranges::copy(x, expected.begin() + 16 + 8);  // one block, and one pixel
  for (const auto& target : {view, dst}) {
    std::ranges::fill(y, 7);
    const auto reorder = bound(reorder_pd.get(), {{src.get(), 0}}, target.get());
    ps_primitive_t list[] = {view.get(), reorder.get()};
    OK(ps_stream_submit(make_stream(ps_eager).get(), 2, list, nullptr));
    CHECK(y == expected);
  }
}

TEST(a_bound_memory_may_differ_in_rank_but_not_in_size, 1) {
  float data[3] = {1, 2, 3};
  const auto column = make_memory(row_major_desc({3, 1, 1}), data),
             shorter = make_memory(row_major_desc({2}), data);
  const auto primitive = bound(linear().get(), {{column.get(), 0}}, column.get());
  ps_primitive_t list[] = {primitive.get()}, refused;
  OK(ps_stream_submit(make_stream(ps_eager).get(), 1, list, nullptr));
  CHECK(data[2] == 7);
  const ps_primitive_at_t input = {shorter.get(), 0};
  const_ps_primitive_t output = column.get();
  FAILS(ps_primitive_create(&refused, linear().get(), &input, &output), ps_invalid_arguments);
}

TEST(queries_group_the_tensors_of_a_backward_pass, 1) {
  const Desc data = named_desc({2, 3, 4, 4}, ps_f32, ps_nchw);
  ps_batch_normalization_desc_t op;
  OK(ps_batch_normalization_backward_desc_init(&op, ps_backward, &data, &data, 1e-5f,
                                               ps_use_scaleshift));
  const auto pd = best(&op);
  const auto find = [&](ps_query_t what, int index) {
    return ps_primitive_desc_query_pd(pd.get(), what, index);
  };
  const std::vector<std::tuple<ps_query_t, int, int>> expected = {
      {ps_query_src_pd, 0, PS_ARG_SRC},
      {ps_query_src_pd, 1, PS_ARG_MEAN},
      {ps_query_src_pd, 2, PS_ARG_VARIANCE},
      {ps_query_diff_dst_pd, 0, PS_ARG_DIFF_DST},
      {ps_query_input_pd, 3, PS_ARG_DIFF_DST},
      {ps_query_weights_pd, 0, PS_ARG_SCALE_SHIFT},
      {ps_query_diff_src_pd, 0, PS_ARG_DIFF_SRC},
      {ps_query_diff_weights_pd, 0, PS_ARG_DIFF_SCALE_SHIFT}};
  for (const auto& [what, index, role] : expected) {
    CHECK(find(what, index) && find(what, index) == find(ps_query_exec_arg_pd, role));
  }
  CHECK(!find(ps_query_dst_pd, 0) && !find(ps_query_workspace_pd, 0));
}

TEST(an_lrn_in_training_offers_a_workspace_but_needs_none, 1) {
  const Desc data = named_desc({1, 3, 2, 2}, ps_f32, ps_nchw);
  ps_lrn_desc_t op;
  OK(ps_lrn_forward_desc_init(&op, ps_forward, ps_lrn_across_channels, &data, 3, 1, 1, 1));
  const auto pd = best(&op);
  CHECK(ps_primitive_desc_query_pd(pd.get(), ps_query_workspace_pd, 0));
  CHECK(ps_primitive_desc_query_s32(pd.get(), ps_query_num_of_outputs_s32, 0) == 1);
}
