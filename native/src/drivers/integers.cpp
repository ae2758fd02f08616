#include "drivers/integers.h"

#include <utility>

namespace primserve {
namespace {

constexpr float kOne = 1;

const float* scales_of(const Args& args, int role) {
  const float* scales = args.get(PS_ARG_SCALES + role);
  return scales ? scales : &kOne;
}

bool is_single(const Desc& desc) { return !present(desc) || element_count(desc) == 1; }

bool is_per_column(const Desc& desc, int axis) {
  return is_single(desc) || (element_count(desc) == desc.dims[axis] && is_contiguous(desc, axis));
}

Desc as_f32(Desc desc) {
  if (present(desc)) desc.data_type = ps_f32;
  return desc;
}

}  // namespace

bool is_per_tensor(const Attributes& attr, int role) {
  const Quantization& found = attr.quantization_of(role);
  return is_single(found.scales) && is_single(found.zero_points);
}

Conversion conversion_of(const Args& args, int role, ps_data_type_t type) {
  const uint8_t* zero = args.get<uint8_t>(PS_ARG_ZERO_POINTS + role);
  return {type, *scales_of(args, role), !zero ? 0 : type == ps_s8 ? int8_t(*zero) : *zero, false};
}

std::optional<IntegerEpilogue> IntegerEpilogue::make(const Attributes& attr, const Desc& src,
                                                     const Desc& bias, const Desc& dst,
                                                     int col_axis, bool by_rows) {
  IntegerEpilogue plan;
  Attributes rest = attr;
  if (attr.scale_mask == 1 << col_axis) {
    plan.output_scales_ = std::exchange(rest.scales, {1.f});
    rest.scale_mask = 0;
  }
  const bool has_bias = present(bias);
  plan.has_integer_bias_ = has_bias && bias.data_type == ps_s32;
  const int bias_axis = bias.ndims == 1 ? 0 : col_axis;
  const auto floats =
      EpiloguePlan::make(rest, plan.has_integer_bias_ ? as_f32(bias) : bias, as_f32(dst), col_axis);
  const Desc& weight_scales = attr.quantization_of(PS_ARG_WEIGHTS).scales;
  if (!floats || !is_byte(src) ||
      !(is_byte(dst) || dst.data_type == ps_f32 || dst.data_type == ps_s32) ||
      (has_bias &&
       (element_count(bias) != dst.dims[col_axis] || !is_per_column(bias, bias_axis))) ||
      !is_per_column(weight_scales, col_axis) || !is_per_tensor(attr, PS_ARG_DST) ||
      (!by_rows && !is_per_tensor(attr, PS_ARG_SRC))) {
    return {};
  }
  const auto step_of = [&](const Desc& desc) -> std::optional<int64_t> {
    if (is_single(desc)) return 0;
    return desc.dims[col_axis] == 1 ? row_stride(desc, dst, col_axis) : std::nullopt;
  };
  const Quantization& source = attr.quantization_of(PS_ARG_SRC);
  const auto scale_step = step_of(source.scales), zero_step = step_of(source.zero_points);
  if (!scale_step || !zero_step) return {};
  plan.floats_ = *floats;
  Integers& integers = plan.integers_;
  integers.flip = src.data_type == ps_s8 ? 128 : 0;
  integers.zero_step = *zero_step;
  integers.scale_step = *scale_step;
  integers.col_scales.varies = !is_single(weight_scales);
  integers.dst_stride = floats->dst_stride();
  integers.result.type = dst.data_type;
  integers.result.rounds_down = attr.round_mode == ps_round_down;
  integers.stores_sums =
      dst.data_type == ps_s32 && !attr.has_scales() && attr.post_ops.entries.empty() &&
      has_bias == plan.has_integer_bias_ &&
      std::ranges::none_of(attr.quantization, [](auto& q) { return present(q.scales); });
  return plan;
}

IntegerEpilogue::Bound::Bound(const IntegerEpilogue& plan, const Args& args)
    : integers(plan.integers_), epilogue(plan.floats_.bind(args)) {
  epilogue.integers = &integers;
  if (!plan.output_scales_.empty()) epilogue.scales = plan.output_scales_.data();
  if (plan.has_integer_bias_) {
    integers.bias = args.get<int32_t>(PS_ARG_BIAS);
    epilogue.bias = nullptr;
  }
  integers.zeros = args.get<uint8_t>(PS_ARG_ZERO_POINTS + PS_ARG_SRC);
  integers.row_scales = scales_of(args, PS_ARG_SRC);
  integers.col_scales.data = scales_of(args, PS_ARG_WEIGHTS);
  integers.dst = args.get<void>(PS_ARG_DST);
  integers.result = conversion_of(args, PS_ARG_DST, integers.result.type);
  integers.result.rounds_down = plan.integers_.result.rounds_down;
  integers.result.by_reciprocal = true;
}

}  // namespace primserve
