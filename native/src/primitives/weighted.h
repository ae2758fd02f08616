// What the primitives of the form (src, weights, bias) -> dst have in common, in any direction.
#pragma once

#include "primitives/selection.h"

namespace primserve {

template <class Op>
ps_prop_kind_t direction(const Op& op) {
  if constexpr (requires { op.prop_kind; }) return op.prop_kind;
  return ps_forward_inference;
}

// The four tensors, or the gradients that stand in their places in a backward pass.
template <class Op>
auto tensors_of(Op& op) {
  struct Tensors {
    decltype((op.src_desc)) src, weights, bias, dst;
  };
  if constexpr (requires { op.prop_kind; }) {
    if (op.prop_kind == ps_backward_data)
      return Tensors{op.diff_src_desc, op.weights_desc, op.bias_desc, op.diff_dst_desc};
    if (op.prop_kind == ps_backward_weights)
      return Tensors{op.src_desc, op.diff_weights_desc, op.diff_bias_desc, op.diff_dst_desc};
  }
  return Tensors{op.src_desc, op.weights_desc, op.bias_desc, op.dst_desc};
}

template <class Op>
Op weighted_op(Op op, const Desc* src, const Desc* weights, const Desc* bias, const Desc* dst) {
  const auto tensors = tensors_of(op);
  tensors.src = deref(src);
  tensors.weights = deref(weights);
  tensors.bias = optional(bias);
  tensors.dst = deref(dst);
  op.accum_data_type = src->data_type == ps_f32 ? ps_f32 : ps_s32;
  return op;
}

template <class Op>
std::vector<Argument> weighted_arguments(const Request& request) {
  const Op& op = request.op<Op>();
  const auto [src, weights, bias, dst] = tensors_of(op);
  if (direction(op) == ps_backward_data)
    return {{PS_ARG_DIFF_DST, dst}, {PS_ARG_WEIGHTS, weights}, {PS_ARG_DIFF_SRC, src, true}};
  if (direction(op) == ps_backward_weights) {
    return {{PS_ARG_SRC, src},
            {PS_ARG_DIFF_DST, dst},
            {PS_ARG_DIFF_WEIGHTS, weights, true},
            {PS_ARG_DIFF_BIAS, bias, true}};
  }
  return {
      {PS_ARG_SRC, src}, {PS_ARG_WEIGHTS, weights}, {PS_ARG_BIAS, bias}, {PS_ARG_DST, dst, true}};
}

template <class Op>
std::vector<Desc*> weighted_descs(Request& request) {
  const auto [src, weights, bias, dst] = tensors_of(request.op<Op>());
  return {&src, &weights, &bias, &dst};
}

template <class Op>
void check_tensors(const Request& request) {
  const Op& op = request.op<Op>();
  const auto [src, weights, bias, dst] = tensors_of(op);
  if (direction(op) != ps_backward_data && direction(op) != ps_backward_weights) {
    check_forward(direction(op));
  } else if (!request.attr.leaves_values() || !request.attr.quantization.empty()) {
    fail(ps_unimplemented, "a backward pass takes no attributes");
  }
  require(direction(op) != ps_backward_data || !present(bias), "backward data takes no bias");
  check(src, "src");
  check(weights, "weights");
  check(dst, "dst");
  if (present(bias)) check(bias, "bias");
}

inline void check_channel_bias(const Desc& bias, const Desc& dst) {
  require(!present(bias) || (bias.ndims == 1 && bias.dims[0] == dst.dims[1]), "bias ", bias,
          " does not match the channels of dst ", dst);
}

template <class Op>
std::string describe_formats(const Op& op) {
  const auto [src, weights, bias, dst] = tensors_of(op);
  return join("fsrc:", format_name(src), " fwei:", format_name(weights),
              " fbia:", format_name(bias), " fdst:", format_name(dst));
}

// Lets what was planned for src, weights and dst run on the arguments of these roles.
inline Runner with_roles(Runner run, int src, int weights, int dst) {
  const std::vector<Argument> roles = {{PS_ARG_SRC, {}}, {PS_ARG_WEIGHTS, {}}, {PS_ARG_DST, {}}};
  return [=](const Args& args) {
    void* const data[] = {args.get<void>(src), args.get<void>(weights), args.get<void>(dst)};
    run(Args(roles, data, args.scratch<std::byte>(0)));
  };
}

// These add diff_bias, if one is wanted, to what computes diff_weights. The first declines layouts
// without contiguous channels.
Runner with_bias_gradient(Runner run, Request& request, const Kernels& kernels,
                          const Desc& diff_bias, const Desc& diff_dst);
Runner with_reference_bias(Runner run, const Desc& diff_bias, const Desc& diff_dst);

const std::vector<ps_prop_kind_t> kWeightedPasses = {ps_forward_training, ps_forward_inference,
                                                     ps_backward_data, ps_backward_weights};

// Besides f32: bf16 weights; or u8 or s8 src and s8 weights, whose sums are exact, with any bias
// and dst.
const std::vector<ps_data_type_t> kWeightedTypes = {ps_f32, ps_bf16, ps_s32, ps_s8, ps_u8};

}  // namespace primserve
