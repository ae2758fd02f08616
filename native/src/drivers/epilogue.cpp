#include "drivers/epilogue.h"

namespace primserve {
namespace {

std::optional<std::pair<float, float>> clamp_bounds(const PostOp& op) {
  if (op.kind != ps_eltwise || op.scale != 1) return {};
  if (op.alg == ps_eltwise_relu && op.alpha == 0) return {{0, INFINITY}};
  if (op.alg == ps_eltwise_bounded_relu) return {{0, op.alpha}};
  if (op.alg == ps_eltwise_clip) return {{op.alpha, op.beta}};
  return {};
}

}  // namespace

std::optional<int64_t> row_stride(const Desc& tensor, const Desc& output, int col_axis) {
  if (!is_plain(tensor)) return {};
  if (element_count(output) == 0) return 0;
  int64_t result = 0, rows_inside = 1;
  for (int axis = output.ndims - 1; axis >= 0; --axis) {
    if (axis == col_axis || output.dims[axis] == 1) continue;
    const int64_t step = tensor.dims[axis] == 1 ? 0 : stride(tensor, axis);
    if (rows_inside == 1) result = step;
    if (step != result * rows_inside) return {};
    rows_inside *= output.dims[axis];
  }
  return result;
}

std::optional<EpiloguePlan> EpiloguePlan::make(const Attributes& attr, const Desc& bias,
                                               const Desc& dst, int col_axis) {
  const auto dst_stride = row_stride(dst, dst, col_axis);
  if (!dst_stride || !is_contiguous(dst, col_axis) || !all_f32({&bias, &dst})) return {};
  if (attr.scale_mask != 0) return {};
  EpiloguePlan plan;
  plan.dst_stride_ = *dst_stride;
  plan.epilogue_.scale = attr.scales[0];
  if (present(bias)) {
    const int axis = bias.ndims == 1 ? 0 : col_axis;
    if (bias.dims[axis] == dst.dims[col_axis] && element_count(bias) == bias.dims[axis]) {
      if (!is_contiguous(bias, axis)) return {};
      plan.bias_role_ = PS_ARG_BIAS;
    } else {
      const PostOp add{.kind = ps_binary, .alg = ps_binary_add, .src = bias};
      if (attr.has_scales() || !plan.add(add, PS_ARG_BIAS, dst, col_axis)) return {};
    }
  }
  int role = PS_ARG_POST_OP_SRC;
  for (const PostOp& post_op : attr.post_ops.entries) {
    if (!plan.add(post_op, role++, dst, col_axis)) return {};
  }
  return plan;
}

bool EpiloguePlan::add(const PostOp& op, int role, const Desc& dst, int col_axis) {
  Epilogue& e = epilogue_;
  const bool can_clamp = e.step_count == 0 && !e.clamps, can_add = can_clamp && !addend_role_;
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
  Step step{op.alg, op.alpha, op.beta, op.scale, {}, 0};
  if (op.kind == ps_binary) {
    const auto rows = row_stride(op.src, dst, col_axis);
    if (!rows || !is_contiguous(op.src, col_axis) || !all_f32({&op.src})) return false;
    step.operand.varies = op.src.dims[col_axis] == dst.dims[col_axis];
    step.row_stride = *rows;
    if (op.alg == ps_binary_add && step.operand.varies && can_add) return set_addend(role, *rows);
    step_roles_[e.step_count] = role;
  }
  e.steps[e.step_count++] = step;
  return true;
}

Epilogue EpiloguePlan::bind(const Args& args) const {
  Epilogue bound = epilogue_;
  bound.bias = args.get(bias_role_);
  bound.addend = args.get(addend_role_);
  for (int i = 0; i < bound.step_count; ++i) bound.steps[i].operand.data = args.get(step_roles_[i]);
  return bound;
}

}  // namespace primserve
