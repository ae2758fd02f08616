// Convolution and pooling.
#include "harness.h"

namespace {

// A random window over a channels-last tensor.
struct Geometry {
  Geometry(int rank, int largest_kernel, int largest_extent) {
    for (int i = 0; i < rank; ++i) {
      kernel[i] = pick(1, largest_kernel);
      strides[i] = one_in(2) ? 1 : pick(2, 3);
      dilates[i] = one_in(4) ? pick(1, 2) : 0;
      begin[i] = one_in(2) ? 0 : pick(0, kernel[i]);
      end[i] = one_in(2) ? begin[i] : pick(1 - strides[i], kernel[i]);
      add_axis(pick(1, largest_extent));
    }
  }

  void add_axis(int extent) {
    const size_t i = inputs.size();
    const int span = (kernel[i] - 1) * (dilates[i] + 1) + 1, pads = begin[i] + end[i];
    inputs.push_back(std::max(extent, span - pads));
    outputs.push_back((inputs[i] + pads - span) / strides[i] + 1);
  }

  Shape with_spatial(Shape leading, const Shape& spatial) const {
    for (int64_t extent : spatial) leading.push_back(extent);
    return leading;
  }

  Desc activations(int channels, const Shape& spatial) const {
    const Shape shape = with_spatial({batch, channels}, spatial);
    return one_in(3) ? with_gaps(shape, ps_f32, channels_last(int(shape.size())))
                     : any_layout(shape);
  }

  int batch = one_in(20) ? 0 : pick(1, 2);
  ps_dims_t kernel = {}, strides = {}, dilates = {}, begin = {}, end = {};
  Shape inputs, outputs;
};

void compare_convolution(const Geometry& g, int groups, int inputs, int outputs,
                         const char* expected, ps_alg_kind_t alg = ps_convolution_direct) {
  const Shape filters = groups > 1 ? Shape{groups, outputs, inputs} : Shape{outputs, inputs};
  const Desc src = g.activations(groups * inputs, g.inputs),
             dst = g.activations(groups * outputs, g.outputs);
  const Desc weights = any_layout(g.with_spatial(filters, {g.kernel, g.kernel + g.inputs.size()}));
  const Desc bias = any_layout({groups * outputs});
  ps_convolution_desc_t op;
  OK(ps_dilated_convolution_forward_desc_init(&op, ps_forward_inference, alg, &src, &weights,
                                              one_in(4) ? nullptr : &bias, &dst, g.strides,
                                              g.dilates, g.begin, g.end, ps_padding_zero));
  Comparison how = kSums;
  how.expected = expected;
  compare(&op, how, random_attributes(shape(dst), channels_last(dst.ndims)).get());
}

}  // namespace

TEST(convolution, 80) {
  const int rank = pick(1, 3), groups = one_in(3) ? pick(2, 3) : 1;
  compare_convolution(Geometry(rank, rank == 3 ? 2 : 4, rank == 1 ? 40 : 12 / rank), groups,
                      pick(1, one_in(2) ? 4 : 40), pick(1, 40), "gemm");
}

TEST(convolution_with_sums_longer_than_a_block, 6) {
  compare_convolution(Geometry(2, 3, 3), 1, pick(300, 900), pick(1, 36), "gemm");
}

TEST(convolution_with_more_taps_than_a_strip, 6) {
  Geometry g(0, 0, 0);
  g.kernel[0] = pick(65, 140);
  g.strides[0] = 1;
  g.begin[0] = g.end[0] = 30;
  g.add_axis(90);
  compare_convolution(g, 2, pick(1, 5), pick(2, 9), "gemm");
}

TEST(depthwise_convolution, 50) {
  const int rank = pick(1, 3);
  compare_convolution(Geometry(rank, 6 - rank, 28 / rank - 4), pick(2, 70), 1, 1, "depthwise");
}

TEST(pooling, 80) {
  const int rank = pick(1, 3), channels = pick(1, 70);
  const Geometry g(rank, 6 - rank, 28 / rank - 4);
  const Desc src = g.activations(channels, g.inputs), dst = g.activations(channels, g.outputs);
  const auto alg = pick<ps_alg_kind_t>(
      {ps_pooling_max, ps_pooling_avg_include_padding, ps_pooling_avg_exclude_padding});
  ps_pooling_desc_t op;
  OK(ps_dilated_pooling_forward_desc_init(&op, ps_forward_inference, alg, &src, &dst, g.strides,
                                          g.kernel, g.dilates, g.begin, g.end, ps_padding_zero));
  Comparison how = alg == ps_pooling_max ? Comparison{} : kSums;
  how.values[PS_ARG_SRC] = [] { return one_in(200) ? NAN : pick_real(-2, 2); };
  compare(&op, how);
}
