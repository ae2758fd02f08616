#include "drivers/convolution.h"

#include "primitives/reference.h"
#include "primitives/weighted.h"

namespace primserve {
namespace {

using Op = ps_convolution_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &weights = op.weights_desc, &dst = op.dst_desc;
  check_forward(op.prop_kind);
  check_algorithm(ps_convolution, op.alg_kind);
  check_tensors(op);
  require(
      (weights.ndims == src.ndims || weights.ndims == src.ndims + 1) && element_count(weights) > 0,
      "weights ", weights, " do not suit src ", src);
  const Convolution conv(op);
  require(src.dims[1] == conv.groups * conv.inputs && dst.dims[1] == conv.groups * conv.outputs,
          "weights ", weights, " do not match the channels of src ", src, " and dst ", dst);
  check_channel_bias(op.bias_desc, dst);
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  const Convolution conv(op);
  return join(ps_prop_kind2str(op.prop_kind), ",", describe_formats(op),
              ",alg:", ps_alg_kind2str(op.alg_kind), ",mb", conv.window.batch, "_",
              conv.grouped ? join("g", conv.groups) : "", "ic", op.src_desc.dims[1], "oc",
              op.dst_desc.dims[1], conv.window.describe(true));
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  if (op.alg_kind == ps_convolution_auto) op.alg_kind = ps_convolution_direct;
  settle_row_major({&op.src_desc, &op.weights_desc, &op.bias_desc, &op.dst_desc});
  return [op, conv = Convolution(op), attr = request.attr,
          threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.src_desc), w(args, PS_ARG_WEIGHTS, op.weights_desc);
    const Tensor bias(args, PS_ARG_BIAS, op.bias_desc);
    write_results(args, attr, threads, op.dst_desc, [&](const Index& out) {
      const int64_t group = out[1] / conv.outputs;
      double sum = present(op.bias_desc) ? bias.at({out[1]}) : 0;
      conv.window.for_each_tap(out, [&](Index in, const Index& tap) {
        Index weight = {group};
        std::copy_n(tap.begin() + 2, 3, weight.begin() + 2 + conv.grouped);
        weight[conv.grouped] = out[1] % conv.outputs;
        for (int64_t channel = 0; channel < conv.inputs; ++channel) {
          in[1] = group * conv.inputs + channel;
          weight[conv.grouped + 1] = channel;
          sum += x.at(in) * w.at(weight);
        }
      });
      return sum;
    });
  };
}

const Listed kFamily({
    .kind = ps_convolution,
    .op_query = ps_query_convolution_d,
    .op_size = sizeof(Op),
    .algorithms = {ps_convolution_direct, ps_convolution_winograd, ps_convolution_auto},
    .data_types = {ps_f32},
    .attributes = kScalesAndPostOps,
    .check = check_op,
    .arguments = weighted_arguments<Op>,
    .describe = describe,
    .implementations = {{"depthwise", plan_depthwise_convolution},
                        {"winograd", plan_winograd_convolution},
                        {"gemm", plan_gemm_convolution},
                        {"ref", reference}},
});

}  // namespace
}  // namespace primserve

ps_status_t ps_convolution_forward_desc_init(
    ps_convolution_desc_t* conv_desc, ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
    const ps_memory_desc_t* src_desc, const ps_memory_desc_t* weights_desc,
    const ps_memory_desc_t* bias_desc, const ps_memory_desc_t* dst_desc, const ps_dims_t strides,
    const ps_dims_t padding_l, const ps_dims_t padding_r, ps_padding_kind_t padding_kind) {
  return ps_dilated_convolution_forward_desc_init(conv_desc, prop_kind, alg_kind, src_desc,
                                                  weights_desc, bias_desc, dst_desc, strides,
                                                  nullptr, padding_l, padding_r, padding_kind);
}

ps_status_t ps_dilated_convolution_forward_desc_init(
    ps_convolution_desc_t* conv_desc, ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
    const ps_memory_desc_t* src_desc, const ps_memory_desc_t* weights_desc,
    const ps_memory_desc_t* bias_desc, const ps_memory_desc_t* dst_desc, const ps_dims_t strides,
    const ps_dims_t dilates, const ps_dims_t padding_l, const ps_dims_t padding_r,
    ps_padding_kind_t padding_kind) {
  using namespace primserve;
  return guard([&] {
    Op op = weighted_op<Op>(ps_convolution, src_desc, weights_desc, bias_desc, dst_desc);
    op.prop_kind = prop_kind;
    op.alg_kind = alg_kind;
    op.padding_kind = padding_kind;
    set_window(op, strides, dilates, padding_l, padding_r);
    init_op(conv_desc, op);
  });
}
