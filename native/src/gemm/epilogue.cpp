#include "gemm/epilogue.h"

#include "kernels/output.h"
#include "tensor/quantization.h"

namespace primserve {
namespace {

std::optional<std::pair<float, float>> clamp_bounds(const PostOp& op) {
  if (op.kind != ps_eltwise || op.scale != 1) return {};
  if (op.alg == ps_eltwise_relu && op.alpha == 0) return {{0, INFINITY}};
  if (op.alg == ps_eltwise_bounded_relu) return {{0, op.alpha}};
  if (op.alg == ps_eltwise_clip) return {{op.alpha, op.beta}};
  return {};
}

bool is_per_column(const Desc& desc, int axis) {
  return is_single(desc) || (element_count(desc) == desc.dims[axis] && is_contiguous(desc, axis));
}

Desc as_f32(Desc desc) {
  if (present(desc)) desc.data_type = ps_f32;
  return desc;
}

}  // namespace

std::optional<EpiloguePlan> EpiloguePlan::make(const Attributes& attr, const Desc& src,
                                               const Desc& bias, const Desc& dst, int col_axis,
                                               bool by_rows) {
  EpiloguePlan plan;
  const bool suits = is_8_bit(src) ? plan.plan_int8(attr, src, bias, dst, col_axis, by_rows)
                                   : all_f32({&src}) && plan.plan_f32(attr, bias, dst, col_axis);
  return suits ? std::optional(plan) : std::nullopt;
}

bool EpiloguePlan::plan_f32(const Attributes& attr, const Desc& bias, const Desc& dst,
                            int col_axis) {
  const auto dst_stride = row_stride(dst, dst, col_axis);
  if (!dst_stride || !is_contiguous(dst, col_axis) || !all_f32({&bias, &dst})) return false;
  if (attr.scale_mask != 0) return false;
  dst_stride_ = *dst_stride;
  epilogue_.scale = attr.scales[0];
  if (present(bias)) {
    const int axis = bias.ndims == 1 ? 0 : col_axis;
    if (bias.dims[axis] == dst.dims[col_axis] && element_count(bias) == bias.dims[axis]) {
      if (!is_contiguous(bias, axis)) return false;
      bias_role_ = PS_ARG_BIAS;
    } else {
      const PostOp add_bias{.kind = ps_binary, .alg = ps_binary_add, .src = bias};
      if (attr.has_scales() || !add(add_bias, PS_ARG_BIAS, dst, col_axis)) return false;
    }
  }
  int role = PS_ARG_POST_OP_SRC;
  for (const PostOp& post_op : attr.post_ops.entries) {
    if (!add(post_op, role++, dst, col_axis)) return false;
  }
  return true;
}

bool EpiloguePlan::plan_int8(const Attributes& attr, const Desc& src, const Desc& bias,
                             const Desc& dst, int col_axis, bool by_rows) {
  Attributes rest = attr;
  if (attr.scale_mask == 1 << col_axis) {
    output_scales_ = std::exchange(rest.scales, {1.f});
    rest.scale_mask = 0;
  }
  const bool has_bias = present(bias);
  has_s32_bias_ = has_bias && bias.data_type == ps_s32;
  const int bias_axis = bias.ndims == 1 ? 0 : col_axis;
  const Desc& weight_scales = attr.quantization_of(PS_ARG_WEIGHTS).scales;
  if (!plan_f32(rest, has_s32_bias_ ? as_f32(bias) : bias, as_f32(dst), col_axis) ||
      !(is_8_bit(dst) || dst.data_type == ps_f32 || dst.data_type == ps_s32) ||
      (has_bias &&
       (element_count(bias) != dst.dims[col_axis] || !is_per_column(bias, bias_axis))) ||
      !is_per_column(weight_scales, col_axis) || !is_per_tensor(attr, PS_ARG_DST) ||
      (!by_rows && !is_per_tensor(attr, PS_ARG_SRC))) {
    return false;
  }
  const auto stride_of = [&](const Desc& desc) -> std::optional<int64_t> {
    if (is_single(desc)) return 0;
    return desc.dims[col_axis] == 1 ? row_stride(desc, dst, col_axis) : std::nullopt;
  };
  const Quantization& source = attr.quantization_of(PS_ARG_SRC);
  const auto row_scale_stride = stride_of(source.scales),
             zero_point_stride = stride_of(source.zero_points);
  if (!row_scale_stride || !zero_point_stride) return false;
  epilogue_.is_quantized = true;
  QuantParams& quant = epilogue_.quant;
  quant.flip = src.data_type == ps_s8 ? 128 : 0;
  quant.zero_point_stride = *zero_point_stride;
  quant.row_scale_stride = *row_scale_stride;
  quant.col_scales.varies = !is_single(weight_scales);
  quant.dst_stride = dst_stride_;
  quant.result.type = dst.data_type;
  quant.result.rounds_down = attr.round_mode == ps_round_down;
  quant.stores_sums =
      dst.data_type == ps_s32 && !attr.has_scales() && attr.post_ops.entries.empty() &&
      has_bias == has_s32_bias_ &&
      std::ranges::none_of(attr.quantization, [](auto& q) { return present(q.scales); });
  return true;
}

bool EpiloguePlan::add(const PostOp& op, int role, const Desc& dst, int col_axis) {
  Epilogue& e = epilogue_;
  const bool can_clamp = e.post_op_count == 0 && !e.clamps, can_add = can_clamp && !addend_role_;
  const auto set_addend = [&](int from, int64_t stride) {
    addend_role_ = from;
    e.adds_output = from == PS_ARG_DST;
    e.addend_stride = stride;
    e.addend_scale = op.scale;
    return true;
  };
  if (op.kind == ps_sum) return can_add && set_addend(PS_ARG_DST, dst_stride_);
  if (const auto bounds = clamp_bounds(op); bounds && can_clamp) {
    std::tie(e.low, e.high) = *bounds;
    return e.clamps = true;
  }
  PostOpArgs args{op.alg, op.alpha, op.beta, op.scale, {}, 0};
  if (op.kind == ps_binary) {
    const auto rows = row_stride(op.src, dst, col_axis);
    if (!rows || !is_contiguous(op.src, col_axis) || !all_f32({&op.src})) return false;
    args.operand.varies = op.src.dims[col_axis] == dst.dims[col_axis];
    args.row_stride = *rows;
    if (op.alg == ps_binary_add && args.operand.varies && can_add) return set_addend(role, *rows);
    post_op_roles_[e.post_op_count] = role;
  }
  e.post_ops[e.post_op_count++] = args;
  return true;
}

Epilogue EpiloguePlan::bind(const Args& args) const {
  Epilogue bound = epilogue_;
  bound.bias = args.get(bias_role_);
  bound.addend = args.get(addend_role_);
  for (int i = 0; i < bound.post_op_count; ++i)
    bound.post_ops[i].operand.data = args.get(post_op_roles_[i]);
  if (!bound.is_quantized) return bound;

  QuantParams& quant = bound.quant;
  if (!output_scales_.empty()) bound.scales = output_scales_.data();
  if (has_s32_bias_) quant.bias = args.get<int32_t>(PS_ARG_BIAS), bound.bias = nullptr;
  quant.zero_points = args.get<uint8_t>(PS_ARG_ZERO_POINTS + PS_ARG_SRC);
  quant.row_scales = scales_of(args, PS_ARG_SRC);
  quant.col_scales.data = scales_of(args, PS_ARG_WEIGHTS);
  quant.dst = args.get<void>(PS_ARG_DST);
  quant.result = conversion_of(args, PS_ARG_DST, quant.result.type);
  quant.result.rounds_down = epilogue_.quant.result.rounds_down;
  quant.result.by_reciprocal = true;
  return bound;
}

}  // namespace primserve
