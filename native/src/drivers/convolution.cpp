#include "drivers/convolution.h"

#include "drivers/channel_windows.h"

namespace primserve {

std::optional<EpiloguePlan> settle_activations(Request& request, bool takes_bf16) {
  auto& op = request.op<ps_convolution_desc_t>();
  settle(op.src_desc, channels_last(op.src_desc.ndims));
  settle(op.dst_desc, channels_last(op.dst_desc.ndims));
  settle(op.bias_desc, {0});
  if (!is_contiguous(op.src_desc, 1) || !all_f32({&op.src_desc})) return {};
  if (op.weights_desc.data_type != ps_f32 && !(takes_bf16 && op.weights_desc.data_type == ps_bf16))
    return {};
  return EpiloguePlan::make(request.attr, op.bias_desc, op.dst_desc, 1);
}

bool settle_algorithm(ps_convolution_desc_t& op, ps_alg_kind_t alg) {
  if (op.alg_kind == ps_convolution_auto) op.alg_kind = alg;
  return op.alg_kind == alg;
}

Order inputs_last(const Desc& weights, bool grouped) {
  Order order = row_major(weights.ndims);
  std::rotate(order.begin() + grouped + 1, order.begin() + grouped + 2, order.end());
  return order;
}

bool settle_panels(Desc& weights, bool grouped, const Kernels& kernels) {
  return settle(weights, inputs_last(weights, grouped), {grouped, kernels.tile_cols});
}

bool settle_depthwise(Desc& weights) {
  Order order = row_major(weights.ndims);
  std::ranges::rotate(order, order.begin() + 3);
  return settle(weights, order);
}

bool Convolution::mirror(const Desc& src) {
  if (std::ranges::any_of(window.axes, [](auto& axis) { return axis.stride > 1; })) return false;
  window.batch_stride = stride(src, 0);
  for (int i = 0; i < window.rank; ++i) {
    WindowAxis& axis = window.axes[3 - window.rank + i];
    std::swap(axis.input, axis.output);
    axis.pad = (axis.kernel - 1) * axis.spacing - axis.pad;
    axis.src_stride = stride(src, 2 + i);
  }
  return true;
}

Runner plan_depthwise_convolution(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto epilogue = settle_activations(request);
  const Convolution conv(op);
  if (!epilogue || !conv.is_depthwise() || !settle_algorithm(op, ps_convolution_direct) ||
      !settle_depthwise(op.weights_desc)) {
    return {};
  }
  if (conv.transposed) return plan_depthwise_deconvolution(request, kernels, conv, *epilogue);
  const ChannelWindows windows(request, conv.window, conv.groups);
  return [windows, plan = *epilogue, &kernels](const Args& args) {
    const Epilogue bound = plan.bind(args);
    windows.run(args, args.get(PS_ARG_WEIGHTS),
                {args.get(PS_ARG_DST), plan.dst_stride(), &bound, 0, 0}, kernels.depthwise);
  };
}

}  // namespace primserve
