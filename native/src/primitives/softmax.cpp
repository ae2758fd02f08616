#include "kernels/reduce.h"
#include "primitives/layer.h"
#include "tensor/axis_layout.h"

namespace primserve {
namespace {

using Op = ps_softmax_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check_layer(op.prop_kind, op.data_desc, op.diff_desc);
  check_algorithm(ps_softmax, op.alg_kind);
  check_axis(op.softmax_axis, op.data_desc);
}

std::vector<Argument> arguments(const Request& request) {
  return layer_arguments(request.op<Op>().data_desc, request.op<Op>().diff_desc, PS_ARG_DST);
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return describe_data(op.prop_kind, op.data_desc,
                       join("alg:", ps_alg_kind2str(op.alg_kind), " axis:", op.softmax_axis),
                       op.diff_desc);
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  if (!resolve_layer(op.data_desc, op.diff_desc)) return {};
  const auto layout = AxisLayout::of(op.data_desc, 1u << op.softmax_axis);
  if (!layout) return {};
  if (goes_backward(op.prop_kind)) {
    return [layout, alg = op.alg_kind, &kernels, threads = request.threads](const Args& args) {
      const float *y = args.get(PS_ARG_DST), *dy = args.get(PS_ARG_DIFF_DST);
      float* dx = args.get(PS_ARG_DIFF_SRC);
      layout->for_each(threads, [&](int64_t at, int64_t, Axes axes) {
        kernels.reduce->softmax_backward(alg, y + at, dy + at, dx + at, axes);
      });
    };
  }
  return [layout, alg = op.alg_kind, &kernels, threads = request.threads](const Args& args) {
    const float* src = args.get(PS_ARG_SRC);
    float* dst = args.get(PS_ARG_DST);
    layout->for_each(threads, [&](int64_t at, int64_t, Axes axes) {
      kernels.reduce->softmax(alg, src + at, dst + at, axes);
    });
  };
}

void reference_backward(const Op& op, int threads, const Args& args) {
  const Tensor y(args, PS_ARG_DST, op.data_desc), dy(args, PS_ARG_DIFF_DST, op.diff_desc),
      dx(args, PS_ARG_DIFF_SRC, op.diff_desc);
  const int axis = op.softmax_axis, count = op.data_desc.dims[axis];
  const bool is_log = op.alg_kind == ps_softmax_log;
  for_each_index(threads, collapsed(op.data_desc, axis), [&](Index at) {
    double sum = 0;
    for (at[axis] = 0; at[axis] < count; ++at[axis]) sum += dy.at(at) * (is_log ? 1 : y.at(at));
    for (at[axis] = 0; at[axis] < count; ++at[axis])
      dx.set(at, is_log ? dy.at(at) - std::exp(y.at(at)) * sum : y.at(at) * (dy.at(at) - sum));
  });
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_layer(op.data_desc, op.diff_desc);
  if (goes_backward(op.prop_kind)) return std::bind_front(reference_backward, op, request.threads);
  return [op, threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.data_desc), y(args, PS_ARG_DST, op.data_desc);
    const int axis = op.softmax_axis, count = op.data_desc.dims[axis];
    for_each_index(threads, collapsed(op.data_desc, axis), [&](Index at) {
      double peak = -INFINITY, sum = 0;
      for (at[axis] = 0; at[axis] < count; ++at[axis]) peak = std::max(peak, x.at(at));
      for (at[axis] = 0; at[axis] < count; ++at[axis]) sum += std::exp(x.at(at) - peak);
      for (at[axis] = 0; at[axis] < count; ++at[axis]) {
        const double shifted = x.at(at) - peak;
        const double value =
            op.alg_kind == ps_softmax_log ? shifted - std::log(sum) : std::exp(shifted) / sum;
        y.set(at, op.alg_kind == ps_softmax_nan_as_zero && std::isnan(value) ? 0 : value);
      }
    });
  };
}

const Registration kFamily({
    .kind = ps_softmax,
    .op_query = ps_query_softmax_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::data_desc, &Op::diff_desc>,
    .algorithms = {ps_softmax_accurate, ps_softmax_log, ps_softmax_nan_as_zero},
    .data_types = {ps_f32, ps_f64},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised, kReduce}},
    .reference = reference,
    .prop_kinds = {ps_forward_training, ps_forward_inference, ps_backward_data},
});

}  // namespace
}  // namespace primserve
