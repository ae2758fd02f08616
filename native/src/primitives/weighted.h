// What the primitives of the form (src, weights, bias) -> dst have in common.
#pragma once

#include "core/primitive.h"

namespace primserve {

template <class Op>
Op weighted_op(ps_primitive_kind_t kind, const Desc* src, const Desc* weights, const Desc* bias,
               const Desc* dst) {
  Op op = {};
  op.primitive_kind = kind;
  op.src_desc = deref(src);
  op.weights_desc = deref(weights);
  op.bias_desc = optional(bias);
  op.dst_desc = deref(dst);
  op.accum_data_type = src->data_type == ps_f32 ? ps_f32 : ps_s32;
  return op;
}

template <class Op>
std::vector<Argument> weighted_arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc},
          {PS_ARG_WEIGHTS, op.weights_desc},
          {PS_ARG_BIAS, op.bias_desc},
          {PS_ARG_DST, op.dst_desc, true}};
}

template <class Op>
void check_tensors(const Op& op) {
  check(op.src_desc, "src");
  check(op.weights_desc, "weights");
  check(op.dst_desc, "dst");
  if (present(op.bias_desc)) check(op.bias_desc, "bias");
}

inline void check_channel_bias(const Desc& bias, const Desc& dst) {
  require(!present(bias) || (bias.ndims == 1 && bias.dims[0] == dst.dims[1]), "bias ", bias,
          " does not match the channels of dst ", dst);
}

template <class Op>
std::string describe_formats(const Op& op) {
  return join("fsrc:", format_name(op.src_desc), " fwei:", format_name(op.weights_desc),
              " fbia:", format_name(op.bias_desc), " fdst:", format_name(op.dst_desc));
}

}  // namespace primserve
