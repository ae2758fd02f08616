#include "primitives/private_descs.h"
#include "primitives/reference.h"
#include "tensor/copy.h"
#include "tensor/elementwise.h"
#include "tensor/scaled_sum.h"

namespace primserve {
namespace {

using Op = ReorderDesc;

bool quantizes_weights(const Op& op) {
  return op.src.data_type == ps_f32 && op.dst.data_type == ps_s8 && op.dst.ndims == 5;
}

// One attribute serves all the reorders of an RNN, and the types tell which part of it applies.
Attributes with_rnn_quantization(Attributes attr, const Op& op) {
  if (!attr.has_rnn_quantization()) return attr;
  auto& post_ops = attr.post_ops.entries;
  if (quantizes_weights(op)) {
    attr.scales = attr.rnn_weights_scales;
    attr.scale_mask = attr.scales.size() > 1 ? 0b11000 : 0;
  } else if (op.src.data_type == ps_f32 && op.dst.data_type == ps_u8) {
    post_ops.push_back(
        {ps_eltwise, 1, ps_eltwise_linear, attr.rnn_data_scale, attr.rnn_data_shift});
  }
  return attr;
}

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check(op.src, "src");
  check(op.dst, "dst");
  require(shape(op.src) == shape(op.dst), "src ", op.src, " and dst ", op.dst, " differ in shape");
  const size_t count = request.attr.rnn_weights_scales.size();
  require(!quantizes_weights(op) || count == 1 || int64_t(count) == element_count(op.dst, 3), count,
          " scales do not match the gates and channels of RNN weights ", op.dst);
}

std::vector<Argument> arguments(const Request& request) {
  return {{PS_ARG_FROM, request.op<Op>().src}, {PS_ARG_TO, request.op<Op>().dst, true}};
}

Runner scaled(const Op& op, const Attributes& attr, int threads) {
  ScaledSum sum{{{PS_ARG_FROM, op.src, attr.scale_mask ? 1 : attr.scales[0]}}, op.dst};
  if (attr.scale_mask) sum.scales = attr.scales, sum.mask = attr.scale_mask;
  sum.rounds_down = attr.round_mode == ps_round_down &&
                    with_type(op.dst.data_type, []<class T>(T) { return std::is_integral_v<T>; });
  const auto& post_ops = attr.post_ops.entries;
  if (post_ops.size() > 1 || (is_wider_than_f32(op.src) && is_wider_than_f32(op.dst))) return {};
  for (const PostOp& post_op : post_ops) {
    if (post_op.kind == ps_sum) {
      if (post_op.scale != 0) sum.terms.push_back({PS_ARG_TO, op.dst, post_op.scale});
    } else if (post_op.alg == ps_eltwise_linear && post_op.scale == 1) {
      sum.terms[0].scale *= post_op.alpha;
      sum.shift = post_op.beta;
    } else {
      return {};
    }
  }
  return plan_scaled_sum(sum, threads);
}

Runner vectorised(Request& request, const Kernels& kernels) {
  const Op& op = request.op<Op>();
  const Attributes attr = with_rnn_quantization(request.attr, op);
  if (!attr.quantization.empty()) {
    return attr.has_rnn_quantization()
               ? Runner{}
               : plan_binary(request, kernels, {ps_binary, ps_alg_kind_undef, {op.src}, op.dst});
  }
  if (!attr.leaves_values()) return scaled(op, attr, request.threads);
  if (!Copy::supports(op.src, op.dst)) return {};
  return [copy = Copy(kernels, op.src, op.dst), threads = request.threads](const Args& args) {
    copy.run(threads, args.get<void>(PS_ARG_FROM), args.get<void>(PS_ARG_TO));
  };
}

Runner reference(Request& request, const Kernels&) {
  return [op = request.op<Op>(), attr = with_rnn_quantization(request.attr, request.op<Op>()),
          threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_FROM, op.src), y(args, PS_ARG_TO, op.dst);
    if (attr.leaves_values() && attr.quantization.empty()) {
      for_each_index(threads, op.dst, [&](const Index& at) { y.copy(at, x, at); });
    } else {
      write_results(args, attr, threads, op.dst, [&](const Index& at) {
        return Quantizers(args, attr).real(PS_ARG_FROM, at, x.at(at));
      });
    }
  };
}

const Registration kFamily({
    .kind = ps_reorder,
    .op_size = sizeof(Op),
    .data_types = kStoredTypes,
    .attributes = kScalesAndPostOps | kQuantization | kRnnQuantization,
    .check = check_op,
    .arguments = arguments,
    .describe = [](const Request& r) { return describe_copy(r.op<Op>().src, r.op<Op>().dst, 1); },
    .implementations = {{"simd", vectorised, kTranspose, true}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
