#include "drivers/matmul.h"
#include "primitives/reference.h"
#include "primitives/weighted.h"

namespace primserve {
namespace {

using Op = ps_inner_product_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &weights = op.weights_desc, &dst = op.dst_desc;
  check_forward(op.prop_kind);
  check_tensors(op);
  require(src.ndims >= 2 && weights.ndims == src.ndims && element_count(weights) > 0 &&
              std::equal(src.dims + 1, src.dims + src.ndims, weights.dims + 1) &&
              shape(dst) == Shape{src.dims[0], weights.dims[0]},
          "src ", src, " and weights ", weights, " do not give dst ", dst);
  check_channel_bias(op.bias_desc, dst);
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join(ps_prop_kind2str(op.prop_kind), ",", describe_formats(op), ",,mb",
              op.src_desc.dims[0], "ic", element_count(op.src_desc, 1), "oc", op.dst_desc.dims[1]);
}

// A matmul, if each sample and each filter is dense in the same order.
Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  settle_row_major({&op.src_desc, &op.bias_desc, &op.dst_desc});
  Order order = order_of(op.src_desc);
  std::erase(order, 0);
  order.insert(order.begin(), 0);
  if (!settle(op.src_desc, order)) return {};
  const int64_t depth = element_count(op.weights_desc, 1), outputs = op.weights_desc.dims[0];
  ps_matmul_desc_t product = {ps_matmul,
                              row_major_desc({op.src_desc.dims[0], depth}, op.src_desc.data_type),
                              strided_desc({depth, outputs}, ps_f32, {1, depth}),
                              op.bias_desc,
                              op.dst_desc,
                              ps_f32};
  if (settle(op.weights_desc, order, {0, kernels.tile_cols})) {
    product.weights_desc = packed_weights(kernels, product.weights_desc);
  } else if (!settle(op.weights_desc, order)) {
    return {};
  }
  return all_f32({&op.weights_desc}) ? plan_matmul(request, kernels, product) : Runner{};
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  settle_row_major({&op.src_desc, &op.weights_desc, &op.bias_desc, &op.dst_desc});
  return [op, attr = request.attr, threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.src_desc), w(args, PS_ARG_WEIGHTS, op.weights_desc);
    const Tensor bias(args, PS_ARG_BIAS, op.bias_desc);
    write_results(args, attr, threads, op.dst_desc, [&](const Index& out) {
      double sum = present(op.bias_desc) ? bias.at({out[1]}) : 0;
      for_each_index(1, collapsed(op.src_desc, 0), [&](Index in) {
        Index weight = in;
        in[0] = out[0];
        weight[0] = out[1];
        sum += x.at(in) * w.at(weight);
      });
      return sum;
    });
  };
}

const Listed kFamily({
    .kind = ps_inner_product,
    .op_query = ps_query_inner_product_d,
    .op_size = sizeof(Op),
    .algorithms = {},
    .data_types = {ps_f32},
    .attributes = kScalesAndPostOps,
    .check = check_op,
    .arguments = weighted_arguments<Op>,
    .describe = describe,
    .implementations = {{"gemm", vectorised}, {"ref", reference}},
});

}  // namespace
}  // namespace primserve

ps_status_t ps_inner_product_forward_desc_init(ps_inner_product_desc_t* ip_desc,
                                               ps_prop_kind_t prop_kind,
                                               const ps_memory_desc_t* src_desc,
                                               const ps_memory_desc_t* weights_desc,
                                               const ps_memory_desc_t* bias_desc,
                                               const ps_memory_desc_t* dst_desc) {
  using namespace primserve;
  return guard([&] {
    Op op = weighted_op<Op>(ps_inner_product, src_desc, weights_desc, bias_desc, dst_desc);
    op.prop_kind = prop_kind;
    init_op(ip_desc, op);
  });
}
