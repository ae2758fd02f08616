// The plain references of convolution and deconvolution.
#include "primitives/reference.h"

#include "primitives/convolution/convolution.h"

namespace primserve {

using Op = ps_convolution_desc_t;

static Op& resolve_plainly(Request& request) {
  Op& op = request.op<Op>();
  resolve_algorithm(op, ps_convolution_direct);
  resolve_row_major({&op.src_desc, &op.weights_desc, &op.bias_desc, &op.dst_desc});
  return op;
}

Runner reference_data(Request& request, const Kernels&) {
  const Op& op = resolve_plainly(request);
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
  const Op& op = resolve_plainly(request);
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

}  // namespace primserve
