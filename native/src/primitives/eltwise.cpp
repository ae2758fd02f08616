#include "drivers/nest.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_eltwise_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check_forward(op.prop_kind);
  check_algorithm(ps_eltwise, op.alg_kind);
  check(op.data_desc, "src");
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return describe_data(op.prop_kind, op.data_desc, join("alg:", ps_alg_kind2str(op.alg_kind)));
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  settle_row_major({&op.data_desc});
  if (!is_plain(op.data_desc) || !all_f32({&op.data_desc})) return {};
  Nest outer = Nest::over({op.data_desc});
  const Nest::Loop inner = outer.take_innermost();
  if (inner.extent > 1 && inner.strides[0] != 1) return {};
  const Step step{op.alg_kind, op.alpha, op.beta, 1, {}, 0};
  return [=, &kernels, threads = request.threads](const Args& args) {
    const float* src = args.get(PS_ARG_SRC);
    float* dst = args.get(PS_ARG_DST);
    outer.for_each_piece(threads, inner, kPieceInL1, 1, [&](const Offsets& at, int64_t count) {
      kernels.eltwise(step, src + at[0], dst + at[0], count);
    });
  };
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  settle_row_major({&op.data_desc});
  return [op, threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.data_desc), y(args, PS_ARG_DST, op.data_desc);
    for_each_index(threads, op.data_desc, [&](const Index& index) {
      y.set(index, eltwise_value(op.alg_kind, x.at(index), op.alpha, op.beta));
    });
  };
}

const Listed kFamily({
    .kind = ps_eltwise,
    .op_query = ps_query_eltwise_d,
    .op_size = sizeof(Op),
    .algorithms = {ps_eltwise_relu,        ps_eltwise_tanh,         ps_eltwise_elu,
                   ps_eltwise_square,      ps_eltwise_abs,          ps_eltwise_sqrt,
                   ps_eltwise_linear,      ps_eltwise_bounded_relu, ps_eltwise_soft_relu,
                   ps_eltwise_hardsigmoid, ps_eltwise_logistic,     ps_eltwise_exp,
                   ps_eltwise_gelu_tanh,   ps_eltwise_swish,        ps_eltwise_log,
                   ps_eltwise_clip,        ps_eltwise_pow,          ps_eltwise_gelu_erf,
                   ps_eltwise_round,       ps_eltwise_mish,         ps_eltwise_hardswish,
                   ps_eltwise_erf,         ps_eltwise_floor,        ps_eltwise_ceil,
                   ps_eltwise_sin,         ps_eltwise_cos},
    .data_types = {ps_f32},
    .attributes = 0,
    .check = check_op,
    .arguments = data_arguments<Op>,
    .describe = describe,
    .implementations = {{"simd", vectorised}, {"ref", reference}},
});

}  // namespace
}  // namespace primserve

ps_status_t ps_eltwise_forward_desc_init(ps_eltwise_desc_t* eltwise_desc, ps_prop_kind_t prop_kind,
                                         ps_alg_kind_t alg_kind, const ps_memory_desc_t* data_desc,
                                         float alpha, float beta) {
  using namespace primserve;
  return guard([&] {
    init_op(eltwise_desc, {ps_eltwise, prop_kind, alg_kind, deref(data_desc), {}, alpha, beta});
  });
}
