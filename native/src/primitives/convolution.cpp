// Convolution and deconvolution. Each is the other's backward data, so there are three things to
// compute: either one forward, and a convolution's diff_weights.
#include "drivers/convolution.h"

#include "drivers/byte_products.h"
#include "drivers/byte_windows.h"
#include "drivers/gradients.h"
#include "primitives/reference.h"
#include "primitives/weighted.h"

namespace primserve {
namespace {

using Op = ps_convolution_desc_t;
using Planner = Runner (*)(Request&, const Kernels&);

// With the tensors of its pass in the places of the forward ones, and a convolution's algorithm.
Op as_forward(const Op& op) {
  const auto [src, weights, bias, dst] = tensors_of(op);
  Op forward = op;
  forward.prop_kind = ps_forward_inference;
  if (op.alg_kind == ps_deconvolution_direct) forward.alg_kind = ps_convolution_direct;
  if (op.alg_kind == ps_deconvolution_winograd) forward.alg_kind = ps_convolution_winograd;
  return weighted_op(forward, &src, &weights, &bias, &dst);
}

// The operation of the other kind that leads from this one's dst to its src.
Op reversed(Op op) {
  op.primitive_kind = op.primitive_kind == ps_convolution ? ps_deconvolution : ps_convolution;
  std::swap(op.src_desc, op.dst_desc);
  Desc& weights = op.weights_desc;
  const int outputs = weights.ndims - op.src_desc.ndims;
  const auto turn = [&](auto* axes) { std::swap(axes[outputs], axes[outputs + 1]); };
  turn(weights.dims);
  if (weights.format == ps_any) return op;
  ps_blocking_desc_t& layout = weights.layout_desc.blocking;
  weights.format = ps_blocked;
  turn(layout.block_dims);
  turn(layout.padding_dims);
  turn(layout.offset_padding_to_data);
  turn(layout.strides[0]);
  turn(layout.strides[1]);
  return op;
}

void check_op(const Request& request) {
  check_algorithm(request.family->kind, request.op<Op>().alg_kind);
  check_tensors<Op>(request);
  const Op op = as_forward(request.op<Op>());
  const Desc &src = op.src_desc, &weights = op.weights_desc, &dst = op.dst_desc;
  require(
      (weights.ndims == src.ndims || weights.ndims == src.ndims + 1) && element_count(weights) > 0,
      "weights ", weights, " do not suit src ", src);
  const Convolution conv = [&] {
    try {
      return Convolution(op);
    } catch (const Error& error) {
      if (op.primitive_kind == ps_convolution) throw;
      fail(error.status, "no convolution leads from the deconvolution's dst ", dst,
           " back to its src ", src, ": ", error.what());
    }
  }();
  require(src.dims[1] == conv.groups * conv.inputs && dst.dims[1] == conv.groups * conv.outputs,
          "weights ", weights, " do not match the channels of src ", src, " and dst ", dst);
  check_channel_bias(op.bias_desc, dst);
}

std::string describe(const Request& request) {
  const Op &asked = request.op<Op>(), op = as_forward(asked);
  const Convolution conv(op);
  Window window = conv.window;
  for (WindowAxis& axis : window.axes) {
    if (conv.transposed) std::swap(axis.input, axis.output);
  }
  return join(ps_prop_kind2str(asked.prop_kind), ",", describe_formats(op),
              ",alg:", ps_alg_kind2str(asked.alg_kind), ",mb", window.batch, "_",
              conv.grouped ? join("g", conv.groups) : "", "ic", op.src_desc.dims[1], "oc",
              op.dst_desc.dims[1], window.describe(true));
}

// Plans any pass of either kind. `data` gets a forward operation. `weights` gets the forward
// convolution whose weights' gradient it writes to PS_ARG_WEIGHTS, given that of PS_ARG_DST.
Runner plan_pass(Request& request, const Kernels& kernels, Planner data, Planner weights) {
  Op& op = request.op<Op>();
  const Op asked = op;
  const bool is_convolution = op.primitive_kind == ps_convolution;
  const bool to_src = op.prop_kind == ps_backward_data,
             to_weights = op.prop_kind == ps_backward_weights;
  if (is_convolution && !to_src && !to_weights) return data(request, kernels);
  const bool reverses = to_src || (to_weights && !is_convolution);
  op = reverses ? reversed(as_forward(asked)) : as_forward(asked);
  if (op.alg_kind == ps_convolution_winograd && !Convolution(op).suits_winograd()) return {};
  const Planner planner = to_weights ? weights : data;
  const Runner run = planner ? planner(request, kernels) : Runner{};
  if (!run) return {};

  const Op settled = reverses ? reversed(op) : op;
  op = asked;
  if (is_convolution) op.alg_kind = settled.alg_kind;
  const auto from = tensors_of(settled);
  const auto to = tensors_of(op);
  const auto adopt = [](Desc& desc, const Desc& chosen) {
    if (desc.format == ps_any) desc = chosen;
  };
  adopt(to.src, from.src);
  adopt(to.weights, from.weights);
  adopt(to.dst, from.dst);
  settle(to.bias, {0});
  if (to_src) return with_roles(run, PS_ARG_DIFF_DST, PS_ARG_WEIGHTS, PS_ARG_DIFF_SRC);
  if (!to_weights) return run;
  return reverses ? with_roles(run, PS_ARG_DIFF_DST, PS_ARG_DIFF_WEIGHTS, PS_ARG_SRC)
                  : with_roles(run, PS_ARG_SRC, PS_ARG_DIFF_WEIGHTS, PS_ARG_DIFF_DST);
}

Op& settle_plainly(Request& request) {
  Op& op = request.op<Op>();
  settle_algorithm(op, ps_convolution_direct);
  settle_row_major({&op.src_desc, &op.weights_desc, &op.bias_desc, &op.dst_desc});
  return op;
}

Runner reference_data(Request& request, const Kernels&) {
  const Op& op = settle_plainly(request);
  return [op, conv = Convolution(op), attr = request.attr,
          threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.src_desc), w(args, PS_ARG_WEIGHTS, op.weights_desc);
    const Quantizers q(args, attr);
    write_results(args, attr, threads, op.dst_desc, [&](const Index& out) {
      const int64_t group = out[1] / conv.outputs;
      double sum = 0, zero = q.zero(PS_ARG_SRC, out);
      const auto add = [&](Index in, const Index& tap) {
        Index weight = {group};
        std::copy_n(tap.begin() + 2, 3, weight.begin() + 2 + conv.grouped);
        weight[conv.grouped] = out[1] % conv.outputs;
        for (int64_t channel = 0; channel < conv.inputs; ++channel) {
          in[1] = group * conv.inputs + channel;
          weight[conv.grouped + 1] = channel;
          sum += (x.at(in) - zero) * w.at(weight);
        }
      };
      conv.transposed ? conv.window.for_each_reader(out, add) : conv.window.for_each_tap(out, add);
      return q.product(sum, out, op.bias_desc, {out[1]});
    });
  };
}

Runner reference_weights(Request& request, const Kernels&) {
  const Op& op = settle_plainly(request);
  return [op, conv = Convolution(op), threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.src_desc), dy(args, PS_ARG_DST, op.dst_desc);
    const Tensor dw(args, PS_ARG_WEIGHTS, op.weights_desc);
    for_each_index(threads, op.weights_desc, [&](const Index& weight) {
      const int64_t group = conv.grouped ? weight[0] : 0, *filter = &weight[conv.grouped];
      double sum = 0;
      for_each_index(1, collapsed(op.dst_desc, 1), [&](Index out) {
        Index in = {out[0], group * conv.inputs + filter[1]};
        out[1] = group * conv.outputs + filter[0];
        for (int at = 2; at < op.src_desc.ndims; ++at) {
          const WindowAxis& axis = conv.window.axes[at + 1 - conv.window.rank];
          in[at] = axis.input_at(out[at], filter[at]);
          if (!axis.contains(in[at])) return;
        }
        sum += x.at(in) * dy.at(out);
      });
      dw.set(weight, sum);
    });
  };
}

Runner reference(Request& request, const Kernels& kernels) {
  const Runner run = plan_pass(request, kernels, reference_data, reference_weights);
  const Op& op = request.op<Op>();
  if (op.prop_kind != ps_backward_weights) return run;
  return with_reference_bias(run, op.diff_bias_desc, op.diff_dst_desc);
}

template <Planner data, Planner weights = nullptr>
Runner vectorised(Request& request, const Kernels& kernels) {
  const Runner run = plan_pass(request, kernels, data, weights);
  const Op& op = request.op<Op>();
  if (op.prop_kind != ps_backward_weights) return run;
  return with_bias_gradient(run, request, kernels, op.diff_bias_desc, op.diff_dst_desc);
}

Family family(ps_primitive_kind_t kind, ps_query_t query, std::vector<ps_alg_kind_t> algorithms) {
  return {.kind = kind,
          .op_query = query,
          .op_size = sizeof(Op),
          .algorithms = algorithms,
          .data_types = kWeightedTypes,
          .attributes = kScalesAndPostOps | kQuantization,
          .check = check_op,
          .arguments = weighted_arguments<Op>,
          .describe = describe,
          .implementations = {{"depthwise",
                               vectorised<plan_depthwise_convolution, plan_depthwise_weights>},
                              {"winograd", vectorised<plan_winograd_convolution>},
                              {"gemm", vectorised<plan_gemm_convolution, plan_gemm_weights>},
                              {"depthwise_int8", plan_byte_depthwise, true},
                              {"int8", plan_byte_convolution, true},
                              {"ref", reference, true}},
          .prop_kinds = kWeightedPasses};
}

const Listed kConvolution(family(ps_convolution, ps_query_convolution_d,
                                 {ps_convolution_direct, ps_convolution_winograd,
                                  ps_convolution_auto}));
const Listed kDeconvolution(family(ps_deconvolution, ps_query_deconvolution_d,
                                   {ps_deconvolution_direct, ps_deconvolution_winograd}));

}  // namespace
}  // namespace primserve
