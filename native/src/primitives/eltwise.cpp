#include "kernels/elementwise.h"
#include "primitives/layer.h"
#include "tensor/copy.h"

namespace primserve {
namespace {

using Op = ps_eltwise_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check_layer(op.prop_kind, op.data_desc, op.diff_data_desc);
  check_algorithm(ps_eltwise, op.alg_kind);
  const bool needs_sign = op.alg_kind == ps_eltwise_relu_use_dst_for_bwd ||
                          op.alg_kind == ps_eltwise_elu_use_dst_for_bwd;
  require(!needs_sign || op.alpha >= 0, "with a negative alpha, dst does not show src's sign");
}

int saved_role(const Op& op) { return takes_dst(op.alg_kind) ? PS_ARG_DST : PS_ARG_SRC; }

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return layer_arguments(op.data_desc, op.diff_data_desc, saved_role(op));
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return describe_data(op.prop_kind, op.data_desc, join("alg:", ps_alg_kind2str(op.alg_kind)),
                       op.diff_data_desc);
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  resolve_layer(op.data_desc, op.diff_data_desc);
  const bool backward = goes_backward(op.prop_kind);
  const Desc &data = op.data_desc, &result = backward ? op.diff_data_desc : data;
  if (!is_plain(data) || !is_plain(result)) return {};
  LoopNest outer = LoopNest::over({result, data});
  const LoopNest::Loop inner = outer.take_innermost();
  if (inner.size > 1 && (inner.strides[0] != 1 || inner.strides[1] != 1)) return {};
  const PostOpArgs step{op.alg_kind, op.alpha, op.beta, 1, {}, 0};
  const auto for_each_chunk = [=, threads = request.threads](auto body) {
    outer.for_each_chunk(threads, inner, kChunkInL1, 1, body);
  };
  if (data.data_type == ps_f64 && !backward) {
    return [=](const Args& args) {
      const double* src = args.get<double>(PS_ARG_SRC);
      double* dst = args.get<double>(PS_ARG_DST);
      for_each_chunk([&](const Offsets& at, int64_t count) {
        for (int64_t i = at[0]; i < at[0] + count; ++i)
          dst[i] = eltwise_value(step.alg, src[i], step.alpha, step.beta);
      });
    };
  }
  if (!all_f32({&data, &result})) {
    // A float holds any value of a narrower type.
    const int64_t size = size_of(data.data_type);
    if (backward || size >= 4) return {};
    return [=, &kernels, widen = row_converter(data.data_type, ps_f32),
            narrow = row_converter(ps_f32, data.data_type)](const Args& args) {
      std::byte *src = args.get<std::byte>(PS_ARG_SRC), *dst = args.get<std::byte>(PS_ARG_DST);
      for_each_chunk([&](const Offsets& at, int64_t count) {
        alignas(kAlignment) float wide[kChunkInL1];
        widen(src + at[0] * size, 1, wide, 1, count);
        kernels.elementwise->eltwise(step, wide, wide, count);
        narrow(wide, 1, dst + at[0] * size, 1, count);
      });
    };
  }
  if (backward) {
    return [=, &kernels, role = saved_role(op)](const Args& args) {
      const float *saved = args.get(role), *dy = args.get(PS_ARG_DIFF_DST);
      float* dx = args.get(PS_ARG_DIFF_SRC);
      for_each_chunk([&](const Offsets& at, int64_t count) {
        kernels.elementwise->eltwise_backward(step, saved + at[1], dy + at[0], dx + at[0], count);
      });
    };
  }
  return [=, &kernels](const Args& args) {
    const float* src = args.get(PS_ARG_SRC);
    float* dst = args.get(PS_ARG_DST);
    for_each_chunk([&](const Offsets& at, int64_t count) {
      kernels.elementwise->eltwise(step, src + at[0], dst + at[0], count);
    });
  };
}

void reference_backward(const Op& op, int threads, const Args& args) {
  const Tensor saved(args, saved_role(op), op.data_desc),
      dy(args, PS_ARG_DIFF_DST, op.diff_data_desc), dx(args, PS_ARG_DIFF_SRC, op.diff_data_desc);
  for_each_index(threads, op.data_desc, [&](const Index& at) {
    const double slope = eltwise_slope(op.alg_kind, saved.at(at), op.alpha, op.beta);
    dx.set(at, slope == 0 ? 0 : slope * dy.at(at));
  });
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_layer(op.data_desc, op.diff_data_desc);
  if (goes_backward(op.prop_kind)) return std::bind_front(reference_backward, op, request.threads);
  return [op, threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.data_desc), y(args, PS_ARG_DST, op.data_desc);
    for_each_index(threads, op.data_desc, [&](const Index& index) {
      y.set(index, eltwise_value(op.alg_kind, x.at(index), op.alpha, op.beta));
    });
  };
}

const Registration kFamily({
    .kind = ps_eltwise,
    .op_query = ps_query_eltwise_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::data_desc, &Op::diff_data_desc>,
    // clang-format off
    .algorithms = {
        ps_eltwise_relu, ps_eltwise_tanh, ps_eltwise_elu, ps_eltwise_square, ps_eltwise_abs,
        ps_eltwise_sqrt, ps_eltwise_linear, ps_eltwise_bounded_relu, ps_eltwise_soft_relu,
        ps_eltwise_hardsigmoid, ps_eltwise_logistic, ps_eltwise_exp, ps_eltwise_gelu_tanh,
        ps_eltwise_swish, ps_eltwise_log, ps_eltwise_clip, ps_eltwise_pow, ps_eltwise_gelu_erf,
        ps_eltwise_round, ps_eltwise_mish, ps_eltwise_hardswish, ps_eltwise_erf, ps_eltwise_floor,
        ps_eltwise_ceil, ps_eltwise_sin, ps_eltwise_cos, ps_eltwise_atan, ps_eltwise_expm1,
        ps_eltwise_log1p, ps_eltwise_soft_relu_v2,
        ps_eltwise_logsigmoid, ps_eltwise_clip_v2, ps_eltwise_relu_use_dst_for_bwd,
        ps_eltwise_tanh_use_dst_for_bwd, ps_eltwise_elu_use_dst_for_bwd,
        ps_eltwise_sqrt_use_dst_for_bwd, ps_eltwise_logistic_use_dst_for_bwd,
        ps_eltwise_exp_use_dst_for_bwd, ps_eltwise_clip_v2_use_dst_for_bwd},
    // clang-format on
    .data_types = {ps_f32, ps_f64, ps_s32, ps_s16, ps_s8, ps_u8},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised}},
    .reference = reference,
    .prop_kinds = {ps_forward_training, ps_forward_inference, ps_backward_data},
});

}  // namespace
}  // namespace primserve
