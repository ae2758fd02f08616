#include "primitives/convolution/convolution.h"

namespace primserve {

std::optional<EpiloguePlan> resolve_activations(Request& request) {
  auto& op = request.op<ps_convolution_desc_t>();
  resolve_layout(op.src_desc, channels_last(op.src_desc.ndims));
  return is_contiguous(op.src_desc, 1) ? resolve_results(request) : std::nullopt;
}

std::optional<EpiloguePlan> resolve_results(Request& request) {
  auto& op = request.op<ps_convolution_desc_t>();
  resolve_layout(op.dst_desc, channels_last(op.dst_desc.ndims));
  resolve_layout(op.bias_desc, {0});
  return EpiloguePlan::make(request.attr, op.src_desc, op.bias_desc, op.dst_desc, 1);
}

bool resolve_algorithm(ps_convolution_desc_t& op, ps_alg_kind_t alg) {
  if (op.alg_kind == ps_convolution_auto) op.alg_kind = alg;
  return op.alg_kind == alg;
}

Order inputs_last(const Desc& weights, bool grouped) {
  Order order = row_major(weights.ndims);
  std::rotate(order.begin() + grouped + 1, order.begin() + grouped + 2, order.end());
  return order;
}

const WeightKind* resolve_panels(ps_convolution_desc_t& op, const Kernels& kernels) {
  Desc& weights = op.weights_desc;
  const bool grouped = weights.ndims > op.src_desc.ndims;
  const WeightKind* kind = WeightKind::of(op.src_desc, weights);
  return kind && resolve_packed(*kind, kernels, weights, inputs_last(weights, grouped), grouped)
             ? kind
             : nullptr;
}

bool resolve_depthwise(Desc& weights) {
  Order order = row_major(weights.ndims);
  std::ranges::rotate(order, order.begin() + 3);
  return resolve_layout(weights, order);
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

}  // namespace primserve
