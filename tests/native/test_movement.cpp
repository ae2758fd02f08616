// Reorder, concat, sum, shuffle and gather.
#include "harness.h"
#include "tensor/formats.h"

namespace {

// Half of them are named formats.
Desc any_kind_of_layout(const Shape& shape, ps_data_type_t type) {
  const int rank = int(shape.size());
  while (one_in(2)) {
    for (int attempt = 0; attempt < 10; ++attempt) {
      const auto name = ps_memory_format_t(pick(ps_x, ps_format_last));
      const Format* format = find_format(name);
      if (format && int(format->order.size()) == rank && !format->compensated_axes)
        return named_desc(shape, type, name);
    }
  }
  return one_in(3)
             ? dense_desc(shape, type, random_order(rank), {pick(0, rank - 1), pick<int>({8, 16})})
             : random_layout(shape, type);
}

Create joining(
    const std::vector<Desc>& sources,
    std::function<ps_status_t(ps_primitive_desc_t*, const_ps_primitive_desc_t*)> create) {
  return [=](ps_primitive_desc_t* pd, ps_engine_t engine) {
    std::vector<std::shared_ptr<ps_primitive_desc>> owners;
    std::vector<const_ps_primitive_desc_t> inputs;
    for (const Desc& source : sources)
      inputs.push_back(owners.emplace_back(memory_pd(source, engine)).get());
    return create(pd, inputs.data());
  };
}

// Products and sums of these are exact in f32, so that every implementation rounds alike.
double dyadic() { return pick(-40, 40) / 8.0; }

}  // namespace

TEST(transposition, 60) {
  const auto side = [] { return one_in(2) ? pick(2, 4) : pick(5, one_in(4) ? 700 : 70); };
  const Shape shape = {pick(1, 2), side(), side()};
  const Desc src = row_major_desc(shape), dst = dense_desc(shape, ps_f32, channels_last(3));
  compare(joining({src, dst},
                  [](ps_primitive_desc_t* pd, const_ps_primitive_desc_t* ends) {
                    return ps_reorder_primitive_desc_create(pd, ends[0], ends[1]);
                  }),
          {.expected = "simd"});
}

TEST(reorder, 300) {
  Shape shape = random_shape(pick(1, 6));
  if (shape.size() > 1 && one_in(3))
    shape = Shape(shape.size(), 2), shape[0] = pick(1, 35), shape[1] = pick(1, 35);
  const auto layout = [&] {
    return any_kind_of_layout(shape, one_in(4) ? pick(kAllTypes) : ps_f32);
  };
  const Desc src = layout(), dst = layout();
  const auto value = [] {
    return one_in(20) ? pick<double>({NAN, 1e30, -1e30}) : pick(-600, 600) / 2.0;
  };
  compare(
      [&](ps_primitive_desc_t* pd, ps_engine_t engine) {
        return ps_reorder_primitive_desc_create(pd, memory_pd(src, engine).get(),
                                                memory_pd(dst, engine).get());
      },
      {.values = {{PS_ARG_FROM, value}}});
}

TEST(reorder_with_scales, 150) {
  const Shape shape = random_shape(pick(1, 5));
  const Desc src = any_kind_of_layout(shape, pick<ps_data_type_t>({ps_f32, ps_s8, ps_u8, ps_s32}));
  const Desc dst = any_kind_of_layout(shape, pick<ps_data_type_t>({ps_f32, ps_s8, ps_u8, ps_s16}));
  Attributes attr;
  attr.round_mode = one_in(2) ? ps_round_nearest : ps_round_down;
  attr.scale_mask = element_count(dst) ? pick(0, (1 << dst.ndims) - 1) : 0;
  size_t count = 1;
  for (int axis = 0; axis < dst.ndims; ++axis)
    count *= attr.scale_mask >> axis & 1 ? shape[axis] : 1;
  attr.scales.resize(count);
  std::ranges::generate(attr.scales, dyadic);
  if (one_in(2)) attr.post_ops.entries.push_back({ps_sum, 0.5f});
  compare(
      [&](ps_primitive_desc_t* pd, ps_engine_t engine) {
        return ps_reorder_primitive_desc_create_v2(pd, memory_pd(src, engine).get(),
                                                   memory_pd(dst, engine).get(), &attr);
      },
      {.values = {{PS_ARG_FROM, [] { return pick(-600, 600) / 2.0; }}, {PS_ARG_TO, dyadic}}});
}

TEST(sum, 80) {
  const Shape shape = random_shape(pick(1, 5));
  const auto layout = [&] { return any_kind_of_layout(shape, one_in(3) ? ps_s8 : ps_f32); };
  std::vector<Desc> sources(pick(1, 10), layout());
  std::vector<float> scales;
  Comparison how;
  for (Desc& source : sources) {
    if (scales.size() < 2 && one_in(2)) source = random_layout(shape);
    how.values[PS_ARG_MULTIPLE_SRC + int(scales.size())] = dyadic;
    scales.push_back(float(dyadic()));
  }
  const Desc dst = one_in(2) ? Desc{} : layout();
  compare(joining(sources,
                  [&](auto pd, auto inputs) {
                    return ps_sum_primitive_desc_create(pd, &dst, int(scales.size()), scales.data(),
                                                        inputs);
                  }),
          how);
}

TEST(shuffle, 60) {
  const int rank = pick(1, 5), axis = pick(0, rank - 1), group_size = pick(1, 5);
  Shape shape = random_shape(rank);
  shape[axis] = group_size * pick(0, 6);
  const Desc data = any_kind_of_layout(shape, pick(kAllTypes));
  ps_shuffle_desc_t op;
  OK(one_in(2) ? ps_shuffle_forward_desc_init(&op, ps_forward, &data, axis, group_size)
               : ps_shuffle_backward_desc_init(&op, &data, axis, group_size));
  compare(&op, {.expected = is_plain(data) ? "simd" : "reordered"});
}

TEST(concat_of_blocks, 30) {
  const auto format = pick<ps_memory_format_t>({ps_nChw8c, ps_nChw16c});
  const int first = one_in(2) ? 16 : pick(1, 7);
  const std::vector<Desc> sources = {named_desc({2, first, 3, 2}, ps_f32, format),
                                     named_desc({2, pick(1, 20), 3, 2}, ps_f32, ps_nChw8c)};
  compare(joining(sources,
                  [](auto pd, auto inputs) {
                    return ps_concat_primitive_desc_create(pd, nullptr, 2, 1, inputs);
                  }),
          {.expected = first == 16 ? "simd" : "reordered"});
}

TEST(convolution_on_named_layouts, 40) {
  const int channels = pick(1, 20), filters = pick(2, 20);
  const auto data = [](const Shape& shape) {
    return named_desc(shape, ps_f32, pick<ps_memory_format_t>({ps_nchw, ps_nChw8c, ps_nChw16c}));
  };
  const Desc src = data({2, channels, 6, 5}), dst = data({2, filters, 4, 3}),
             bias = row_major_desc({filters});
  const Desc weights =
      named_desc({filters, channels, 3, 3}, ps_f32,
                 pick<ps_memory_format_t>({ps_oihw, ps_OIhw8i8o, ps_Ohwi8o, ps_OIhw8i16o2i}));
  const ps_dims_t ones = {1, 1}, zeros = {};
  ps_convolution_desc_t op;
  OK(ps_convolution_forward_desc_init(&op, ps_forward, ps_convolution_direct, &src, &weights, &bias,
                                      &dst, ones, zeros, zeros, ps_padding_zero));
  Comparison how = kSums;
  how.expected = "reordered";
  compare(&op, how, random_attributes(shape(dst), channels_last(4)).get());
}

TEST(concat, 50) {
  const int rank = pick(1, 4), axis = pick(0, rank - 1);
  const auto type = pick(kAllTypes);
  Shape shape = random_shape(rank);
  std::vector<Desc> sources(pick(1, 4));
  for (Desc& source : sources) {
    shape[axis] = pick(0, 6);
    source = random_layout(shape, type);
  }
  compare(joining(sources,
                  [&](auto pd, auto inputs) {
                    return ps_concat_primitive_desc_create(pd, nullptr, int(sources.size()), axis,
                                                           inputs);
                  }),
          {});
}

TEST(gather, 50) {
  const int rank = pick(1, 3), axis = pick(0, rank - 1), size = pick(1, 9);
  Shape table = random_shape(rank);
  const Shape which = one_in(2) ? Shape{pick(0, 7)} : Shape{pick(1, 3), pick(1, 3)};
  table[axis] = size;
  Shape result = table;
  result.insert(result.erase(result.begin() + axis), which.begin(), which.end());
  const auto type = pick(kAllTypes);
  const Desc src = row_major_desc(table, type), dst = row_major_desc(result, type);
  const Desc indices = row_major_desc(which, one_in(2) ? ps_s32 : ps_s64);
  ps_gather_desc_t op;
  OK(ps_gather_desc_init(&op, &src, &indices, &dst, axis));
  compare(&op, {.values = {{PS_ARG_SRC_1, [=] { return pick(-size, size - 1); }}}});
}
