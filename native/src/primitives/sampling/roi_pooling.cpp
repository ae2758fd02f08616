#include "primitives/sampling/sampler.h"

namespace primserve {
namespace {

// Detectors use 0 to 4. The work for a bin grows with its square.
constexpr int kMostSamplingRatio = 64;

// A region is cut off this far from the origin, where f32 no longer tells pixels apart.
constexpr float kFarthest = 0x1p24f;

class RoiSampler {
 public:
  using Op = ps_roi_pooling_desc_t;

  RoiSampler(const Op& op, const Args& args)
      : op_(op), rois_(args.get(PS_ARG_SRC_1)), images_(args.get<int64_t>(PS_ARG_SRC_2)) {
    for (int64_t roi = 0; roi < op.indices_desc.dims[0]; ++roi) {
      require(images_[roi] >= 0 && images_[roi] < op.src_desc.dims[0], "region ", roi,
              " is in image ", images_[roi], " of a batch of ", op.src_desc.dims[0]);
    }
  }

  static bool resolve_layouts(Op& op) {
    return resolve_layout(op.rois_desc, row_major(2)) &&
           resolve_layout(op.indices_desc, row_major(1));
  }

  bool takes_max() const { return op_.alg_kind != ps_roi_align_avg; }

  template <class Visit>
  void taps(int64_t roi, int64_t pixel, const Visit& visit) const {
    // Read again, so clamped again: the caller's buffer may have changed meanwhile.
    const int64_t image =
        std::clamp<int64_t>(images_[roi], 0, op_.src_desc.dims[0] - 1) * stride(op_.src_desc, 0);
    const float* corners = rois_ + 4 * roi;
    if (std::any_of(corners, corners + 4, [](float each) { return std::isnan(each); }))
      return visit(image, NAN);
    const int64_t width = op_.dst_desc.dims[3];
    along(2, corners[1], corners[3], pixel / width, [&](int64_t y, float y_weight) {
      if (y < 0) return visit(-1, 0);
      along(3, corners[0], corners[2], pixel % width, [&](int64_t x, float x_weight) {
        visit(x < 0 ? -1 : image + y + x, y_weight * x_weight);
      });
    });
  }

 private:
  float scaled(float coordinate) const {
    return std::min(kFarthest, std::max(-kFarthest, coordinate * op_.spatial_scale));
  }

  // Visits the taps of one bin along one axis. There is at least one, if only outside the image.
  template <class Visit>
  void along(int axis, float from, float to, int64_t bin, const Visit& visit) const {
    if (op_.alg_kind == ps_roi_pool_max) return pixels(axis, scaled(from), scaled(to), bin, visit);
    const float shift = op_.half_pixel ? 0.5f : 0;
    samples(axis, scaled(from) - shift, scaled(to) - shift, bin, visit);
  }

  template <class Visit>
  void pixels(int axis, float from, float to, int64_t bin, const Visit& visit) const {
    const float length = std::max(std::round(to) - std::round(from) + 1, 1.f);
    const float bin_size = length / float(op_.dst_desc.dims[axis]);
    const auto inside = [&](float edge) {
      return std::clamp<int64_t>(int64_t(edge) + std::lround(from), 0, op_.src_desc.dims[axis]);
    };
    const int64_t begin = inside(std::floor(float(bin) * bin_size));
    const int64_t end = inside(std::ceil(float(bin + 1) * bin_size));
    if (begin >= end) visit(-1, 0);
    for (int64_t i = begin; i < end; ++i) visit(i * stride(op_.src_desc, axis), 1);
  }

  template <class Visit>
  void samples(int axis, float from, float to, int64_t bin, const Visit& visit) const {
    const int64_t size = op_.src_desc.dims[axis], step = stride(op_.src_desc, axis);
    const float length = op_.half_pixel ? to - from : std::max(to - from, 1.f);
    const float bin_size = length / float(op_.dst_desc.dims[axis]);
    const float start = from + float(bin) * bin_size;
    const int64_t count = op_.sampling_ratio ? op_.sampling_ratio : int64_t(std::ceil(bin_size));
    int64_t begin = 0, end = count;
    if (count > kMostSamplingRatio) {
      // Skip the samples far outside the image, so that a huge region costs no more than the image.
      const auto sample_at = [&](int64_t position) {
        const double sample = (double(position) - start) / bin_size * double(count);
        return std::clamp<int64_t>(int64_t(sample), 0, count);
      };
      begin = sample_at(-8), end = sample_at(size + 8);
    }
    if (end - begin < std::max<int64_t>(count, 1)) visit(-1, 0);
    for (int64_t i = begin; i < end; ++i) {
      const float at = start + (float(i) + 0.5f) * bin_size / float(count);
      if (at < -1 || at > float(size)) {
        visit(-1, 0);
        continue;
      }
      const int64_t below = std::clamp<int64_t>(int64_t(at), 0, size - 1);
      const float part = below == size - 1 ? 0 : std::max(at, 0.f) - float(below);
      const float share = takes_max() ? 1 : 1 / float(count);
      visit(below * step, (1 - part) * share);
      visit(std::min(below + 1, size - 1) * step, part * share);
    }
  }

  const Op& op_;
  const float* rois_;
  const int64_t* images_;
};

using Op = RoiSampler::Op;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &rois = op.rois_desc, &images = op.indices_desc,
             &dst = op.dst_desc;
  check_algorithm(ps_roi_pooling, op.alg_kind);
  check(src, "src");
  check(rois, "rois");
  check(images, "indices");
  check(dst, "dst");
  require(all_f32({&src, &rois, &dst}) && images.data_type == ps_s64,
          "src, rois and dst are f32, and the indices s64");
  require(src.ndims == 4 && dst.ndims == 4 && src.dims[1] == dst.dims[1] &&
              shape(rois) == Shape{dst.dims[0], 4} && shape(images) == Shape{dst.dims[0]},
          "src ", src, ", rois ", rois, " and indices ", images, " do not give dst ", dst);
  require(element_count(src, 2) || !element_count(dst), "cannot pool the empty ", src);
  require(op.sampling_ratio >= 0 && op.sampling_ratio <= kMostSamplingRatio,
          "expected a sampling ratio of 0 to ", kMostSamplingRatio, ", got ", op.sampling_ratio);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc},
          {PS_ARG_SRC_1, op.rois_desc},
          {PS_ARG_SRC_2, op.indices_desc},
          {PS_ARG_DST, op.dst_desc, true}};
}

const Registration kFamily({
    .kind = ps_roi_pooling,
    .op_query = ps_query_roi_pooling_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::src_desc, &Op::rois_desc, &Op::indices_desc, &Op::dst_desc>,
    .algorithms = {ps_roi_align_avg, ps_roi_align_max, ps_roi_pool_max},
    .data_types = {ps_f32},
    .check = check_op,
    .arguments = arguments,
    .describe = describe_src_to_dst<Op>,
    .implementations = {{"simd", sample_channels_last<RoiSampler>, kWindow}},
    .reference = sample_elements<RoiSampler>,
});

}  // namespace
}  // namespace primserve
