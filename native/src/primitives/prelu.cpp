#include "kernels/elementwise.h"
#include "primitives/layer.h"
#include "tensor/unbroadcast.h"

namespace primserve {
namespace {

using Op = ps_prelu_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check_layer(op.prop_kind, op.data_desc, op.diff_data_desc);
  check_layer(op.prop_kind, op.weights_desc, op.diff_weights_desc);
  require(broadcasts_to(op.weights_desc, op.data_desc), "weights ", op.weights_desc,
          " do not broadcast to src ", op.data_desc);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  std::vector<Argument> list = layer_arguments(op.data_desc, op.diff_data_desc);
  list.insert(list.begin() + 1, {PS_ARG_WEIGHTS, op.weights_desc});
  list.push_back({PS_ARG_DIFF_WEIGHTS, op.diff_weights_desc, true});
  return list;
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return describe_data(op.prop_kind, op.data_desc, join("weights:", shape_text(op.weights_desc)),
                       op.diff_data_desc);
}

Runner vectorised_backward(Request& request, const Kernels& kernels) {
  const Op& op = request.op<Op>();
  return [sums = Unbroadcast(request, kernels, op.data_desc, op.weights_desc, 1),
          &kernels](const Args& args) {
    const float *x = args.get(PS_ARG_SRC), *slopes = args.get(PS_ARG_WEIGHTS),
                *dy = args.get(PS_ARG_DIFF_DST), zero = 0;
    float* dx = args.get(PS_ARG_DIFF_SRC);
    const auto piece = [&](int64_t at, int64_t slope, int64_t count, Unbroadcast::Buffers& spare) {
      kernels.elementwise->binary(ps_binary_min, {x + at, true}, {&zero, false}, spare[0], count);
      kernels.elementwise->binary(ps_binary_mul, {spare[0], true}, {dy + at, true}, spare[0],
                                  count);
      const PostOpArgs leaky{ps_eltwise_relu, 0, 0, 1, {slopes + slope, sums.varies()}, 0};
      kernels.elementwise->eltwise_backward(leaky, x + at, dy + at, dx + at, count);
      return Unbroadcast::Terms{spare[0]};
    };
    sums.run(args, {args.get(PS_ARG_DIFF_WEIGHTS)}, piece);
  };
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  if (!resolve_layer(op.data_desc, op.diff_data_desc)) return {};
  const Order order = order_of(op.data_desc);
  if (!resolve_layout(op.weights_desc, order) || !resolve_layout(op.diff_weights_desc, order))
    return {};
  if (!all_f32({&op.weights_desc, &op.diff_weights_desc})) return {};
  if (goes_backward(op.prop_kind))
    return element_count(op.data_desc) ? vectorised_backward(request, kernels) : Runner();
  LoopNest outer = LoopNest::over({op.data_desc, op.weights_desc});
  const LoopNest::Loop inner = outer.take_innermost();
  return [=, &kernels, threads = request.threads](const Args& args) {
    const float *src = args.get(PS_ARG_SRC), *slopes = args.get(PS_ARG_WEIGHTS);
    float* dst = args.get(PS_ARG_DST);
    outer.for_each_chunk(threads, inner, kChunkInL1, 1, [&](const Offsets& at, int64_t count) {
      kernels.elementwise->binary(ps_eltwise_relu, {src + at[0], true},
                                  {slopes + at[1], inner.strides[1] != 0}, dst + at[0], count);
    });
  };
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_layer(op.data_desc, op.diff_data_desc);
  resolve_layer(op.weights_desc, op.diff_weights_desc, order_of(op.data_desc));
  return [op, threads = request.threads](const Args& args) {
    const Desc& data = op.data_desc;
    const Tensor x(args, PS_ARG_SRC, data), w(args, PS_ARG_WEIGHTS, op.weights_desc);
    if (!goes_backward(op.prop_kind)) {
      const Tensor y(args, PS_ARG_DST, data);
      return for_each_index(threads, data, [&](const Index& at) {
        y.set(at, x.at(at) > 0 ? x.at(at) : x.at(at) * w.at(at));
      });
    }
    const Tensor dy(args, PS_ARG_DIFF_DST, op.diff_data_desc),
        dx(args, PS_ARG_DIFF_SRC, op.diff_data_desc),
        dw(args, PS_ARG_DIFF_WEIGHTS, op.diff_weights_desc);
    const Desc members = sharing(data, op.weights_desc);
    for_each_index(threads, op.weights_desc, [&](const Index& origin) {
      double sum = 0;
      for_each_in_box(origin, members, [&](const Index& at) {
        sum += std::min(x.at(at), 0.0) * dy.at(at);
        dx.set(at, x.at(at) > 0 ? dy.at(at) : dy.at(at) * w.at(at));
      });
      dw.set(origin, sum);
    });
  };
}

const Registration kFamily({
    .kind = ps_prelu,
    .op_query = ps_query_prelu_d,
    .op_size = sizeof(Op),
    .reorderable =
        descs<Op, &Op::data_desc, &Op::weights_desc, &Op::diff_data_desc, &Op::diff_weights_desc>,
    .data_types = {ps_f32},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised}},
    .reference = reference,
    .prop_kinds = {ps_forward_training, ps_forward_inference, ps_backward},
});

}  // namespace
}  // namespace primserve
