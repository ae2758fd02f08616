#include "primitives/normalization.h"

#include "primitives/reference.h"

namespace primserve {
namespace {

// Training with a fused ReLU remembers which results were positive.
Desc workspace(const Normalization& n) {
  const bool needed = n.flags & ps_fuse_bn_relu && n.prop_kind == ps_forward_training;
  return needed ? row_major_desc(shape(n.data), ps_u8) : Desc{};
}

}  // namespace

void Normalization::check() const {
  check_forward(prop_kind);
  primserve::check(data, "src");
  primserve::check(statistics, "the statistics");
  require(data.ndims >= 2, "normalisation needs two dimensions or more, got ", data);
  Shape expected = statistics_per_channel ? Shape{channels()} : shape(data);
  if (!statistics_per_channel) expected.pop_back();
  require(shape(statistics) == expected && statistics.data_type == ps_f32, "statistics ",
          statistics, " do not suit src ", data);
  const unsigned separate = ps_use_scale | ps_use_shift;
  const unsigned known = ps_use_global_stats | ps_use_scaleshift | separate |
                         (statistics_per_channel ? unsigned{ps_fuse_bn_relu} : 0);
  require(!(flags & ~known) && !(flags & ps_use_scaleshift && flags & separate),
          "normalisation flags ", flags, " are not valid");
}

std::vector<Argument> Normalization::arguments() const {
  const Desc none = {}, stats = has_statistics() ? statistics : none;
  const Desc row = named_desc({channels()}, ps_f32, ps_x);
  const bool computed = !(flags & ps_use_global_stats);
  return {{PS_ARG_SRC, data},
          {PS_ARG_DST, data, true},
          {PS_ARG_MEAN, stats, computed},
          {PS_ARG_VARIANCE, stats, computed},
          {PS_ARG_SCALE_SHIFT,
           flags & ps_use_scaleshift ? named_desc({2, channels()}, ps_f32, ps_nc) : none},
          {PS_ARG_SCALE, flags & ps_use_scale ? row : none},
          {PS_ARG_SHIFT, flags & ps_use_shift ? row : none},
          {PS_ARG_WORKSPACE, workspace(*this), true}};
}

std::string Normalization::describe() const {
  return describe_data(prop_kind, data, join("flags:", flags));
}

Operand Normalization::scale(const Args& args) const {
  static constexpr float kOne = 1;
  const float* values = args.get(flags & ps_use_scaleshift ? PS_ARG_SCALE_SHIFT : PS_ARG_SCALE);
  return {values ? values : &kOne, values != nullptr};
}

Operand Normalization::shift(const Args& args) const {
  static constexpr float kZero = 0;
  const float* values =
      flags & ps_use_scaleshift ? scale(args).data + channels() : args.get(PS_ARG_SHIFT);
  return {values ? values : &kZero, values != nullptr};
}

void Normalization::run_reference(int threads, const Args& args) const {
  const Desc mask = workspace(*this);
  const Tensor x(args, PS_ARG_SRC, data), y(args, PS_ARG_DST, data),
      positive(args, PS_ARG_WORKSPACE, mask);
  const Tensor means(args, PS_ARG_MEAN, statistics), variances(args, PS_ARG_VARIANCE, statistics);
  const Operand scales = scale(args), shifts = shift(args);
  Desc members = data;
  for (int axis = 0; axis < data.ndims; ++axis) {
    if ((axis == channel_axis) == statistics_per_channel) members.dims[axis] = 1;
  }
  for_each_index(threads, statistics, [&](const Index& group) {
    const Index origin = statistics_per_channel ? Index{0, group[0]} : group;
    const auto for_each_member = [&](auto body) {
      for_each_index(1, members, [&](Index at) {
        std::ranges::transform(at, origin, at.begin(), std::plus());
        body(at);
      });
    };
    double mean = 0, variance = 0;
    if (flags & ps_use_global_stats) {
      mean = means.at(group);
      variance = variances.at(group);
    } else {
      const double count = double(element_count(members));
      for_each_member([&](const Index& at) { mean += x.at(at) / count; });
      for_each_member([&](const Index& at) { variance += std::pow(x.at(at) - mean, 2) / count; });
      if (has_statistics()) {
        means.set(group, mean);
        variances.set(group, variance);
      }
    }
    for_each_member([&](const Index& at) {
      const int64_t c = at[channel_axis];
      const double value =
          (x.at(at) - mean) / std::sqrt(variance + epsilon) * scales.data[scales.varies * c] +
          shifts.data[shifts.varies * c];
      y.set(at, flags & ps_fuse_bn_relu && value < 0 ? 0 : value);
      if (present(mask)) positive.set(at, int64_t{value > 0});
    });
  });
}

}  // namespace primserve
