#include "drivers/byte_products.h"
#include "drivers/gradients.h"
#include "drivers/matmul.h"
#include "drivers/streamed.h"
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
std::optional<Order> settle_samples(Desc& src) {
  settle_row_major({&src});
  Order order = order_of(src);
  std::erase(order, 0);
  order.insert(order.begin(), 0);
  return settle(src, order) ? std::optional(order) : std::nullopt;
}

// diff_src = diff_dst weights, and diff_weights = diff_dst' src.
Runner vectorised_backward(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  const auto [src, weights, bias, dst] = tensors_of(op);
  const auto order = settle_samples(src);
  if (!order || !settle(weights, *order) || !settle(dst, {0, 1}) || !settle(bias, {0}) ||
      !all_f32({&src, &weights, &dst})) {
    return {};
  }
  const bool to_src = op.prop_kind == ps_backward_data;
  const int64_t outputs = dst.dims[1], cols = element_count(weights, 1);
  const StreamedProduct product(kernels, request.threads,
                                {dst.dims[!to_src], cols, dst.dims[to_src]});
  const int64_t scratch = request.reserve_scratch(product.scratch_floats());
  const Runner run = [=](const Args& args) {
    const float* dy = args.get(PS_ARG_DIFF_DST);
    product.run(to_src ? Matrix{dy, outputs, 1} : Matrix{dy, 1, outputs},
                {args.get(to_src ? PS_ARG_WEIGHTS : PS_ARG_SRC), cols, 1},
                {args.get(to_src ? PS_ARG_DIFF_SRC : PS_ARG_DIFF_WEIGHTS), cols},
                args.scratch(scratch));
  };
  return with_bias_gradient(run, request, kernels, bias, dst);
}

// A matmul, if each sample and each filter is dense in the same order.
Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  if (op.prop_kind >= ps_backward) return vectorised_backward(request, kernels);
  settle_row_major({&op.bias_desc, &op.dst_desc});
  const auto order = settle_samples(op.src_desc);
  if (!order) return {};
  const int64_t depth = element_count(op.weights_desc, 1), outputs = op.weights_desc.dims[0];
  ps_matmul_desc_t product = {ps_matmul,
                              row_major_desc({op.src_desc.dims[0], depth}, op.src_desc.data_type),
                              strided_desc({depth, outputs}, ps_f32, {1, depth}),
                              op.bias_desc,
                              op.dst_desc,
                              ps_f32};
  if (settle(op.weights_desc, *order, {0, kernels.tile_cols})) {
    product.weights_desc = packed_weights(kernels, product.weights_desc);
  } else if (!settle(op.weights_desc, *order)) {
    return {};
  }
  return all_f32({&op.weights_desc}) ? plan_matmul(request, kernels, product) : Runner{};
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
  settle_row_major({&all.src, &all.weights, &all.bias, &all.dst});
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

const Listed kFamily({
    .kind = ps_inner_product,
    .op_query = ps_query_inner_product_d,
    .op_size = sizeof(Op),
    .algorithms = {},
    .data_types = kWeightedTypes,
    .attributes = kScalesAndPostOps | kQuantization,
    .check = check_op,
    .arguments = weighted_arguments<Op>,
    .describe = describe,
    .implementations = {{"gemm", vectorised},
                        {"int8", plan_byte_inner_product, true},
                        {"ref", reference, true}},
    .prop_kinds = kWeightedPasses,
});

void init(Op* desc, ps_prop_kind_t prop_kind, const Desc* src, const Desc* weights,
          const Desc* bias, const Desc* dst) {
  Op op = {};
  op.primitive_kind = ps_inner_product;
  op.prop_kind = prop_kind;
  init_op(desc, weighted_op(op, src, weights, bias, dst));
}

}  // namespace
}  // namespace primserve

using namespace primserve;

ps_status_t ps_inner_product_forward_desc_init(Op* desc, ps_prop_kind_t prop_kind, const Desc* src,
                                               const Desc* weights, const Desc* bias,
                                               const Desc* dst) {
  return guard([&] {
    check_forward(prop_kind);
    init(desc, prop_kind, src, weights, bias, dst);
  });
}

ps_status_t ps_inner_product_backward_data_desc_init(Op* desc, const Desc* diff_src,
                                                     const Desc* weights, const Desc* diff_dst) {
  return guard([&] { init(desc, ps_backward_data, diff_src, weights, nullptr, diff_dst); });
}

ps_status_t ps_inner_product_backward_weights_desc_init(Op* desc, const Desc* src,
                                                        const Desc* diff_weights,
                                                        const Desc* diff_bias,
                                                        const Desc* diff_dst) {
  return guard([&] { init(desc, ps_backward_weights, src, diff_weights, diff_bias, diff_dst); });
}
