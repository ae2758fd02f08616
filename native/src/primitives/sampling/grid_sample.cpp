#include "primitives/sampling/sampler.h"

namespace primserve {
namespace {

class GridSampler {
 public:
  using Op = ps_grid_sample_desc_t;

  GridSampler(const Op& op, const Args& args)
      : op_(op), grid_(args.get(PS_ARG_SRC_1)), rank_(op.src_desc.ndims - 2) {}

  static bool resolve_layouts(Op& op) {
    resolve_row_major({&op.grid_desc});
    return is_plain(op.grid_desc);
  }

  bool takes_max() const { return false; }

  template <class Visit>
  void taps(int64_t n, int64_t pixel, const Visit& visit) const {
    const float* point = grid_ + n * stride(op_.grid_desc, 0) + pixel * stride(op_.grid_desc, 1);
    AxisTaps axes[3];
    for (int i = 0; i < rank_; ++i)
      fill(axes[i], rank_ + 1 - i, point[i * stride(op_.grid_desc, 2)]);
    for (int i = rank_; i < 3; ++i) axes[i].add(0, 1);
    const auto& [x, y, z] = axes;
    const int64_t image = n * stride(op_.src_desc, 0);
    for (int k = 0; k < z.count; ++k) {
      for (int j = 0; j < y.count; ++j) {
        for (int i = 0; i < x.count; ++i) {
          visit(image + z.offsets[k] + y.offsets[j] + x.offsets[i],
                z.weights[k] * y.weights[j] * x.weights[i]);
        }
      }
    }
  }

 private:
  struct AxisTaps {
    void add(int64_t offset, float weight) { offsets[count] = offset, weights[count++] = weight; }

    int count = 0;
    int64_t offsets[4];
    float weights[4];
  };

  static float cubic(float distance) {
    constexpr float a = -0.75f;
    return distance <= 1 ? ((a + 2) * distance - (a + 3)) * distance * distance + 1
                         : ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
  }

  // The pixel that stands for one outside an axis, or -1 for a zero.
  int64_t padded(int64_t index, int64_t size) const {
    if (op_.padding_kind == ps_padding_zero) return -1;
    if (op_.padding_kind == ps_padding_border || size == 1) return index < 0 ? 0 : size - 1;
    const int64_t period = 2 * (op_.align_corners ? size - 1 : size);
    index = (index % period + period) % period;
    return index < size ? index : period - index - !op_.align_corners;
  }

  void fill(AxisTaps& taps, int axis, float coordinate) const {
    const int64_t size = op_.src_desc.dims[axis], step = stride(op_.src_desc, axis);
    float at = op_.align_corners ? (coordinate + 1) / 2 * float(size - 1)
                                 : ((coordinate + 1) * float(size) - 1) / 2;
    if (std::isnan(at)) return taps.add(0, at);
    at = std::clamp(at, -0x1p40f, 0x1p40f);  // outside any image, and safe as an integer
    int64_t below = int64_t(at);
    below -= float(below) > at;
    const float part = at - float(below);
    const auto add = [&](int64_t index, float weight) {
      if (index < 0 || index >= size) index = padded(index, size);
      if (index >= 0) taps.add(index * step, weight);
    };
    if (op_.alg_kind == ps_grid_sample_nearest) {
      add(below + (part > 0.5f || (part == 0.5f && below % 2)), 1);
    } else if (op_.alg_kind == ps_grid_sample_linear) {
      add(below, 1 - part);
      add(below + 1, part);
    } else {
      for (int i = -1; i < 3; ++i) add(below + i, cubic(std::abs(float(i) - part)));
    }
  }

  const Op& op_;
  const float* grid_;
  int rank_;
};

using Op = GridSampler::Op;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &grid = op.grid_desc, &dst = op.dst_desc;
  check_algorithm(ps_grid_sample, op.alg_kind);
  require(unsigned(op.padding_kind) <= ps_padding_reflection, "unknown padding kind ",
          int(op.padding_kind));
  check(src, "src");
  check(grid, "grid");
  check(dst, "dst");
  require(all_f32({&src, &grid, &dst}), "src, grid and dst are f32");
  require(src.ndims >= 3 && src.ndims <= 5 && dst.ndims == 3 &&
              std::equal(src.dims, src.dims + 2, dst.dims) &&
              shape(grid) == Shape{src.dims[0], dst.dims[2], src.ndims - 2},
          "src ", src, " and grid ", grid, " do not give dst ", dst);
  require(element_count(src) || !element_count(dst), "cannot sample the empty ", src);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc}, {PS_ARG_SRC_1, op.grid_desc}, {PS_ARG_DST, op.dst_desc, true}};
}

const Registration kFamily({
    .kind = ps_grid_sample,
    .op_query = ps_query_grid_sample_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::src_desc, &Op::grid_desc, &Op::dst_desc>,
    .algorithms = {ps_grid_sample_nearest, ps_grid_sample_linear, ps_grid_sample_cubic},
    .data_types = {ps_f32},
    .check = check_op,
    .arguments = arguments,
    .describe = describe_src_to_dst<Op>,
    .implementations = {{"simd", sample_channels_last<GridSampler>, kWindow}},
    .reference = sample_elements<GridSampler>,
});

}  // namespace
}  // namespace primserve
