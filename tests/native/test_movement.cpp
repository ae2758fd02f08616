// Reorder, concat and gather.
#include "harness.h"

TEST(reorder, 150) {
  const int rank = pick(1, 5);
  const Shape shape = random_shape(rank);
  const Block block{pick(0, rank - 1), pick<int>({8, 16})};
  const auto layout = [&] {
    const auto type = one_in(4) ? pick(kAllTypes) : ps_f32;
    return one_in(4) ? dense_desc(shape, type, random_order(rank), block)
                     : random_layout(shape, type);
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

TEST(concat, 50) {
  const int rank = pick(1, 4), axis = pick(0, rank - 1);
  const auto type = pick(kAllTypes);
  Shape shape = random_shape(rank);
  std::vector<Desc> sources(pick(1, 4));
  for (Desc& source : sources) {
    shape[axis] = pick(0, 6);
    source = random_layout(shape, type);
  }
  compare(
      [&](ps_primitive_desc_t* pd, ps_engine_t engine) {
        std::vector<std::shared_ptr<ps_primitive_desc>> owners;
        std::vector<const_ps_primitive_desc_t> inputs;
        for (const Desc& source : sources)
          inputs.push_back(owners.emplace_back(memory_pd(source, engine)).get());
        return ps_concat_primitive_desc_create(pd, nullptr, int(inputs.size()), axis,
                                               inputs.data());
      },
      {});
}

TEST(gather, 50) {
  const int rank = pick(1, 3), axis = pick(0, rank - 1), extent = pick(1, 9);
  Shape table = random_shape(rank);
  const Shape which = one_in(2) ? Shape{pick(0, 7)} : Shape{pick(1, 3), pick(1, 3)};
  table[axis] = extent;
  Shape result = table;
  result.insert(result.erase(result.begin() + axis), which.begin(), which.end());
  const auto type = pick(kAllTypes);
  const Desc src = row_major_desc(table, type), dst = row_major_desc(result, type);
  const Desc indices = row_major_desc(which, one_in(2) ? ps_s32 : ps_s64);
  ps_gather_desc_t op;
  OK(ps_gather_desc_init(&op, &src, &indices, &dst, axis));
  compare(&op, {.values = {{PS_ARG_SRC_1, [=] { return pick(-extent, extent - 1); }}}});
}
