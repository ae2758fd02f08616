#include "primitives/normalization/normalization.h"

#include "kernels/output.h"

namespace primserve {
namespace {

// The elements that share an index of the statistics, or of the scales.
template <class Body>
void for_each_member(const Normalization& n, bool of_channel, const Index& group,
                     const Body& body) {
  Desc members = n.data;
  for (int axis = 0; axis < members.ndims; ++axis) {
    if ((axis == n.channel_axis) == of_channel) members.dims[axis] = 1;
  }
  Index origin = of_channel ? Index{} : group;
  if (of_channel) origin[n.channel_axis] = group[0];
  for_each_in_box(origin, members, body);
}

double group_size(const Normalization& n) {
  return double(element_count(n.data)) / double(element_count(n.statistics));
}

void reference_forward(const Normalization& n, int threads, const Args& args) {
  const Desc mask = n.workspace();
  const Tensor x(args, PS_ARG_SRC, n.data), y(args, PS_ARG_DST, n.data),
      positive(args, PS_ARG_WORKSPACE, mask);
  const Tensor means(args, PS_ARG_MEAN, n.statistics),
      variances(args, PS_ARG_VARIANCE, n.statistics);
  const Operand scales = n.scale(args), shifts = n.shift(args);
  for_each_index(threads, n.statistics, [&](const Index& group) {
    const auto in_group = [&](auto body) {
      for_each_member(n, n.statistics_per_channel, group, body);
    };
    double mean = 0, variance = 0;
    if (n.flags & ps_use_global_stats) {
      mean = means.at(group);
      variance = variances.at(group);
    } else {
      const double count = group_size(n);
      in_group([&](const Index& at) { mean += x.at(at); });
      mean = n.flags & ps_rms_norm ? 0 : mean / std::max(count, 1.);
      in_group([&](const Index& at) { variance += std::pow(x.at(at) - mean, 2) / count; });
      if (n.has_statistics()) {
        means.set(group, mean);
        variances.set(group, variance);
      }
    }
    in_group([&](const Index& at) {
      const int64_t c = at[n.channel_axis];
      const double value =
          (x.at(at) - mean) / std::sqrt(variance + n.epsilon) * scales.data[scales.varies * c] +
          shifts.data[shifts.varies * c];
      y.set(at, n.flags & ps_fuse_bn_relu && value < 0 ? 0 : value);
      if (present(mask)) positive.set(at, int64_t{value > 0});
    });
  });
}

void reference_backward(const Normalization& n, int threads, const Args& args) {
  const Desc mask = n.workspace();
  const Tensor x(args, PS_ARG_SRC, n.data), diff_dst(args, PS_ARG_DIFF_DST, n.diff),
      dx(args, PS_ARG_DIFF_SRC, n.diff), positive(args, PS_ARG_WORKSPACE, mask);
  const Tensor means(args, PS_ARG_MEAN, n.statistics),
      variances(args, PS_ARG_VARIANCE, n.statistics);
  const Operand scales = n.scale(args);
  const auto group_of = [&](const Index& at) {
    return n.statistics_per_channel ? Index{at[1]} : at;
  };
  const auto factor = [&](const Index& at) {
    return 1 / std::sqrt(variances.at(group_of(at)) + n.epsilon);
  };
  const auto standard = [&](const Index& at) {
    return (x.at(at) - means.at(group_of(at))) * factor(at);
  };
  const auto dy = [&](const Index& at) {
    return present(mask) && !positive.at(at) ? 0 : diff_dst.at(at);
  };
  const auto scaled = [&](const Index& at) {
    return dy(at) * scales.data[scales.varies * at[n.channel_axis]];
  };
  // These come first, since diff_src may overwrite diff_dst.
  float *diff_scale = n.diff_scale(args), *diff_shift = n.diff_shift(args);
  for (int64_t c = 0; c < n.channels() && n.has_weight_gradients(); ++c) {
    double sum = 0, product = 0;
    for_each_member(n, true, {c}, [&](const Index& at) {
      sum += dy(at);
      product += dy(at) * standard(at);
    });
    if (diff_scale) diff_scale[c] = float(product);
    if (diff_shift) diff_shift[c] = float(sum);
  }
  for_each_index(threads, n.statistics, [&](const Index& group) {
    const auto in_group = [&](auto body) {
      for_each_member(n, n.statistics_per_channel, group, body);
    };
    if (n.flags & ps_use_global_stats)
      return in_group([&](const Index& at) { dx.set(at, factor(at) * scaled(at)); });
    double mean = 0, product = 0;
    in_group([&](const Index& at) {
      mean += scaled(at) / group_size(n);
      product += scaled(at) * standard(at) / group_size(n);
    });
    in_group([&](const Index& at) {
      dx.set(at, factor(at) * (scaled(at) - mean - standard(at) * product));
    });
  });
}

}  // namespace

Moments::Moments(const float* data, int64_t length, int64_t runs, int64_t stride, bool centres) {
  const auto average = [&](auto term) {
    double sum = 0;
    for (int64_t run = 0; run < runs; ++run)
      sum += std::transform_reduce(data + run * stride, data + run * stride + length, 0.,
                                   std::plus(), term);
    return sum / double(runs * length);
  };
  mean = centres ? average([](double x) { return x; }) : 0;
  variance = average([&](double x) { return (x - mean) * (x - mean); });
}

void Normalization::check() const {
  check_layer(prop_kind, data, diff);
  primserve::check(statistics, "the statistics");
  require(data.ndims >= 2, "normalisation needs two dimensions or more, got ", data);
  Shape expected = statistics_per_channel ? Shape{channels()} : shape(data);
  if (!statistics_per_channel) expected.pop_back();
  require(shape(statistics) == expected && statistics.data_type == ps_f32, "statistics ",
          statistics, " do not suit src ", data);
  const unsigned separate = ps_use_scale | ps_use_shift;
  const unsigned known = ps_use_global_stats | ps_use_scaleshift | separate |
                         (statistics_per_channel ? unsigned{ps_fuse_bn_relu}
                          : has_statistics()     ? 0
                                                 : unsigned{ps_rms_norm});
  require(!(flags & ~known) && !(flags & ps_use_scaleshift && flags & separate),
          "normalisation flags ", flags, " are not valid");
}

std::vector<Argument> Normalization::arguments() const {
  const Desc none = {}, stats = has_statistics() ? statistics : none;
  const Desc row = named_desc({channels()}, ps_f32, ps_x);
  const Desc both = flags & ps_use_scaleshift ? named_desc({2, channels()}, ps_f32, ps_nc) : none,
             scales = flags & ps_use_scale ? row : none, shifts = flags & ps_use_shift ? row : none;
  if (goes_backward(prop_kind)) {
    const bool all = has_weight_gradients();
    return {{PS_ARG_SRC, data},
            {PS_ARG_MEAN, stats},
            {PS_ARG_VARIANCE, stats},
            {PS_ARG_DIFF_DST, diff},
            {PS_ARG_SCALE_SHIFT, both},
            {PS_ARG_SCALE, scales},
            {PS_ARG_WORKSPACE, workspace()},
            {PS_ARG_DIFF_SRC, diff, true},
            {PS_ARG_DIFF_SCALE_SHIFT, all ? both : none, true},
            {PS_ARG_DIFF_SCALE, all ? scales : none, true},
            {PS_ARG_DIFF_SHIFT, all ? shifts : none, true}};
  }
  const bool computed = !(flags & ps_use_global_stats);
  return {{PS_ARG_SRC, data},
          {PS_ARG_DST, data, true},
          {PS_ARG_MEAN, stats, computed},
          {PS_ARG_VARIANCE, stats, computed},
          {PS_ARG_SCALE_SHIFT, both},
          {PS_ARG_SCALE, scales},
          {PS_ARG_SHIFT, shifts},
          {PS_ARG_WORKSPACE, workspace(), true}};
}

std::string Normalization::describe() const {
  return describe_data(prop_kind, data, join("flags:", flags), diff);
}

Operand Normalization::scale(const Args& args) const {
  static constexpr float kOne = 1;
  const float* values = args.get(flags & ps_use_scaleshift ? PS_ARG_SCALE_SHIFT : PS_ARG_SCALE);
  return {values ? values : &kOne, values != nullptr};
}

Operand Normalization::shift(const Args& args) const {
  const float* values =
      flags & ps_use_scaleshift ? scale(args).data + channels() : args.get(PS_ARG_SHIFT);
  return values ? Operand{values, true} : kZeros;
}

float* Normalization::diff_scale(const Args& args) const {
  return args.get(flags & ps_use_scaleshift ? PS_ARG_DIFF_SCALE_SHIFT : PS_ARG_DIFF_SCALE);
}

float* Normalization::diff_shift(const Args& args) const {
  float* both = args.get(PS_ARG_DIFF_SCALE_SHIFT);
  return both ? both + channels() : args.get(PS_ARG_DIFF_SHIFT);
}

Desc Normalization::workspace() const {
  const bool needed = flags & ps_fuse_bn_relu && prop_kind != ps_forward_inference;
  return needed ? dense_desc(shape(data), ps_u8, order_of(data)) : Desc{};
}

Desc Normalization::channel_desc() const {
  Shape sizes(data.ndims, 1);
  sizes[channel_axis] = channels();
  return row_major_desc(sizes);
}

void Normalization::run_reference(int threads, const Args& args) const {
  (goes_backward(prop_kind) ? reference_backward : reference_forward)(*this, threads, args);
}

}  // namespace primserve
