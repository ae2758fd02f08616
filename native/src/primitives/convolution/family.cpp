// Convolution and deconvolution. Each is the other's backward data, so there are three things to
// compute: either one forward, and a convolution's diff_weights.
#include "primitives/convolution/convolution.h"
#include "primitives/reference.h"
#include "primitives/weighted.h"

namespace primserve {
namespace {

using Op = ps_convolution_desc_t;
using Planner = Runner (*)(Request&, const Kernels&);

// The forward operation on the same tensors as this pass, with a convolution's name for its
// algorithm.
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
  const auto swap_channels = [&](auto* axes) { std::swap(axes[outputs], axes[outputs + 1]); };
  swap_channels(weights.dims);
  if (weights.format == ps_any) return op;
  ps_blocking_desc_t& layout = weights.layout_desc.blocking;
  weights.format = ps_blocked;
  swap_channels(layout.block_dims);
  swap_channels(layout.padding_dims);
  swap_channels(layout.offset_padding_to_data);
  swap_channels(layout.strides[0]);
  swap_channels(layout.strides[1]);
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

  const Op resolved = reverses ? reversed(op) : op;
  op = asked;
  if (is_convolution) op.alg_kind = resolved.alg_kind;
  const auto from = tensors_of(resolved);
  const auto to = tensors_of(op);
  const auto adopt = [](Desc& desc, const Desc& chosen) {
    if (desc.format == ps_any) desc = chosen;
  };
  adopt(to.src, from.src);
  adopt(to.weights, from.weights);
  adopt(to.dst, from.dst);
  resolve_layout(to.bias, {0});
  if (to_src) return with_roles(run, PS_ARG_DIFF_DST, PS_ARG_WEIGHTS, PS_ARG_DIFF_SRC);
  if (!to_weights) return run;
  return reverses ? with_roles(run, PS_ARG_DIFF_DST, PS_ARG_DIFF_WEIGHTS, PS_ARG_SRC)
                  : with_roles(run, PS_ARG_SRC, PS_ARG_DIFF_WEIGHTS, PS_ARG_DIFF_DST);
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

template <Planner plan>
Runner forward_only(Request& request, const Kernels& kernels) {
  return request.op<Op>().prop_kind < ps_backward ? plan(request, kernels) : Runner{};
}

Family family(ps_primitive_kind_t kind, ps_query_t query, std::vector<ps_alg_kind_t> algorithms) {
  return {
      .kind = kind,
      .op_query = query,
      .op_size = sizeof(Op),
      .reorderable = weighted_descs<Op>,
      .algorithms = algorithms,
      .data_types = kWeightedTypes,
      .attributes = kScalesAndPostOps | kQuantization,
      .check = check_op,
      .arguments = weighted_arguments<Op>,
      .describe = describe,
      .implementations = {{"depthwise",
                           vectorised<plan_depthwise_convolution, plan_depthwise_weights>, kWindow},
                          {"winograd", vectorised<plan_winograd_convolution>, kGemm},
                          {"gemm", vectorised<plan_gemm_convolution, plan_gemm_weights>, kGemm},
                          {"depthwise_int8", forward_only<plan_int8_depthwise>, kWindow, true},
                          {"int8_winograd", forward_only<plan_int8_winograd>, kInt8Gemm, true},
                          {"int8", forward_only<plan_int8_convolution>, kInt8Gemm, true}},
      .reference = reference,
      .prop_kinds = kWeightedPasses};
}

const Registration kConvolution(family(ps_convolution, ps_query_convolution_d,
                                       {ps_convolution_direct, ps_convolution_winograd,
                                        ps_convolution_auto}));
const Registration kDeconvolution(family(ps_deconvolution, ps_query_deconvolution_d,
                                         {ps_deconvolution_direct, ps_deconvolution_winograd}));

}  // namespace
}  // namespace primserve
