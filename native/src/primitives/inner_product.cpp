#include "gemm/matmul.h"
#include "gemm/sgemm.h"
#include "kernels/gemm.h"
#include "primitives/reference.h"
#include "primitives/weighted.h"

namespace primserve {
namespace {

using Op = ps_inner_product_desc_t;

void check_op(const Request& request) {
  check_tensors<Op>(request);
  const auto [src, weights, bias, dst] = tensors_of(request.op<Op>());
  require(src.ndims >= 2 && weights.ndims == src.ndims && element_count(weights) > 0 &&
              std::equal(src.dims + 1, src.dims + src.ndims, weights.dims + 1) &&
              shape(dst) == Shape{src.dims[0], weights.dims[0]},
          "src ", src, " and weights ", weights, " do not give dst ", dst);
  check_channel_bias(bias, dst);
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  const auto [src, weights, bias, dst] = tensors_of(op);
  return join(ps_prop_kind2str(op.prop_kind), ",", describe_formats(op), ",,mb", src.dims[0], "ic",
              element_count(src, 1), "oc", dst.dims[1]);
}

// Gives an order in which each sample is dense, if there is one.
std::optional<Order> resolve_samples(Desc& src) {
  resolve_row_major({&src});
  Order order = order_of(src);
  std::erase(order, 0);
  order.insert(order.begin(), 0);
  return resolve_layout(src, order) ? std::optional(order) : std::nullopt;
}

// diff_src = diff_dst weights, and diff_weights = diff_dst' src.
Runner vectorised_backward(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  const auto [src, weights, bias, dst] = tensors_of(op);
  const auto order = resolve_samples(src);
  if (!order || !resolve_layout(weights, *order) || !resolve_layout(dst, {0, 1}) ||
      !resolve_layout(bias, {0}) || !all_f32({&src, &weights, &dst})) {
    return {};
  }
  const bool to_src = op.prop_kind == ps_backward_data;
  const int64_t outputs = dst.dims[1], cols = element_count(weights, 1);
  const Sgemm sgemm(request, kernels, request.threads, dst.dims[!to_src], cols, dst.dims[to_src]);
  const Runner run = [=](const Args& args) {
    const float* dy = args.get(PS_ARG_DIFF_DST);
    sgemm.run(args, to_src ? Matrix{dy, outputs, 1} : Matrix{dy, 1, outputs},
              Matrix{args.get(to_src ? PS_ARG_WEIGHTS : PS_ARG_SRC), cols, 1},
              {args.get(to_src ? PS_ARG_DIFF_SRC : PS_ARG_DIFF_WEIGHTS), cols});
  };
  return with_bias_gradient(run, request, kernels, bias, dst);
}

// A matmul, if each sample and each filter is dense in the same order.
template <bool kIsQuantized>
Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  if (op.prop_kind >= ps_backward)
    return kIsQuantized ? Runner{} : vectorised_backward(request, kernels);
  Desc &src = op.src_desc, &weights = op.weights_desc;
  const WeightKind* kind = WeightKind::of(src, weights);
  if (!kind || kind->is_quantized != kIsQuantized) return {};
  resolve_row_major({&op.bias_desc, &op.dst_desc});
  if (kIsQuantized) resolve_layout(src, channels_last(src.ndims));
  const auto order = resolve_samples(src);
  if (!order) return {};

  // Packing pads the innermost axis of a filter to whole K groups.
  const GemmKernel& kernel = kind->kernel(kernels);
  const bool is_packed = resolve_packed(*kind, kernels, weights, *order, 0);
  if (!is_packed && !resolve_layout(weights, *order)) return {};
  const int64_t k = element_count(weights, 1), run = is_packed ? weights.dims[order->back()] : k;
  Desc b = strided_desc({is_packed ? k / run * round_up(run, kernel.kr) : k, weights.dims[0]},
                        kind->type, {1, k});
  if (is_packed) b = kind->pack_b(b, matmul_order(2), 1, kernel.nr);
  const Desc a = row_major_desc({src.dims[0], k}, src.data_type);
  return plan_matmul(request, kernels, *kind,
                     {ps_matmul, a, b, op.bias_desc, op.dst_desc, op.accum_data_type}, run);
}

// diff_src sums over the outputs, and diff_weights over the batch.
Runner reference_backward(const Request& request) {
  const Op& op = request.op<Op>();
  const bool to_src = op.prop_kind == ps_backward_data;
  const Runner run = [op, to_src, threads = request.threads](const Args& args) {
    const auto [src, weights, bias, dst] = tensors_of(op);
    const Tensor dy(args, PS_ARG_DIFF_DST, dst);
    const Tensor given(args, to_src ? PS_ARG_WEIGHTS : PS_ARG_SRC, to_src ? weights : src);
    const Desc& wanted = to_src ? src : weights;
    const Tensor result(args, to_src ? PS_ARG_DIFF_SRC : PS_ARG_DIFF_WEIGHTS, wanted);
    const int64_t terms = dst.dims[to_src];
    for_each_index(threads, wanted, [&](const Index& out) {
      double sum = 0;
      Index in = out;
      for (in[0] = 0; in[0] < terms; ++in[0])
        sum += given.at(in) * (to_src ? dy.at({out[0], in[0]}) : dy.at({in[0], out[0]}));
      result.set(out, sum);
    });
  };
  return with_reference_bias(run, tensors_of(op).bias, op.diff_dst_desc);
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  const auto all = tensors_of(op);
  resolve_row_major({&all.src, &all.weights, &all.bias, &all.dst});
  if (op.prop_kind >= ps_backward) return reference_backward(request);
  return [op, attr = request.attr, threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.src_desc), w(args, PS_ARG_WEIGHTS, op.weights_desc);
    const Quantizers q(args, attr);
    write_results(args, attr, threads, op.dst_desc, [&](const Index& out) {
      double sum = 0, zero = q.zero(PS_ARG_SRC, out);
      for_each_index(1, collapsed(op.src_desc, 0), [&](Index in) {
        Index weight = in;
        in[0] = out[0];
        weight[0] = out[1];
        sum += (x.at(in) - zero) * w.at(weight);
      });
      return q.product(sum, out, op.bias_desc, {out[1]});
    });
  };
}

const Registration kFamily({
    .kind = ps_inner_product,
    .op_query = ps_query_inner_product_d,
    .op_size = sizeof(Op),
    .reorderable = weighted_descs<Op>,
    .data_types = kWeightedTypes,
    .attributes = kScalesAndPostOps | kQuantization,
    .check = check_op,
    .arguments = weighted_arguments<Op>,
    .describe = describe,
    .implementations = {{"gemm", vectorised<false>, kGemm},
                        {"int8", vectorised<true>, kInt8Gemm, true}},
    .reference = reference,
    .prop_kinds = kWeightedPasses,
});

}  // namespace
}  // namespace primserve
