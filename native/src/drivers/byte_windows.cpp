#include "drivers/byte_windows.h"

#include "drivers/channel_windows.h"
#include "drivers/convolution.h"
#include "drivers/integers.h"

namespace primserve {
namespace {

// Floats hold a sum exactly up to 2^24: this many products of 255 and 128, or values of 255.
constexpr int64_t kMostProducts = 512, kMostValues = 65536;

template <class Op>
std::optional<IntegerEpilogue> settle_bytes(Request& request, const Desc& bias) {
  Op& op = request.op<Op>();
  if (op.prop_kind >= ps_backward) return {};
  settle(op.src_desc, channels_last(op.src_desc.ndims));
  settle(op.dst_desc, channels_last(op.dst_desc.ndims));
  // An s32 result would show how its bias rounds.
  if (!is_contiguous(op.src_desc, 1) || op.dst_desc.data_type == ps_s32) return {};
  return IntegerEpilogue::make(request.attr, op.src_desc, bias, op.dst_desc, 1, false);
}

}  // namespace

Runner plan_byte_depthwise(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  settle(op.bias_desc, {0});
  const auto epilogue = settle_bytes<ps_convolution_desc_t>(request, op.bias_desc);
  if (!epilogue) return {};
  const Convolution conv(op);
  if (conv.transposed || !conv.is_depthwise() || conv.window.volume() > kMostProducts ||
      op.weights_desc.data_type != ps_s8 || !settle_algorithm(op, ps_convolution_direct) ||
      !settle_depthwise(op.weights_desc)) {
    return {};
  }
  const int64_t count = element_count(op.weights_desc);
  return [windows = ChannelWindows(request, conv.window, conv.groups), plan = *epilogue, count,
          widened = request.reserve_scratch(count), &kernels](const Args& args) {
    kernels.from_integers({ps_s8, 1, 0, false}, args.get<void>(PS_ARG_WEIGHTS),
                          args.scratch(widened), count);
    const IntegerEpilogue::Bound bound(plan, args);
    windows.run(args, args.scratch(widened), {nullptr, 0, &bound.epilogue, 0, 0},
                kernels.depthwise);
  };
}

Runner plan_byte_pooling(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_pooling_desc_t>();
  const auto epilogue = settle_bytes<ps_pooling_desc_t>(request, {});
  if (!epilogue || (op.alg_kind == ps_pooling_max && op.prop_kind == ps_forward_training))
    return {};
  const Window window(op, op.kernel);
  if (window.volume() > kMostValues) return {};
  return [windows = ChannelWindows(request, window, op.src_desc.dims[1]), plan = *epilogue,
          alg = op.alg_kind, volume = window.volume(), &kernels](const Args& args) {
    const IntegerEpilogue::Bound bound(plan, args);
    const Output out{nullptr, 0, &bound.epilogue, 0, 0};
    if (alg == ps_pooling_max) return windows.run(args, nullptr, out, kernels.pool_max);
    const auto average = [&](WindowRun& run) {
      // Unlike a multiplication by the reciprocal, a division keeps a half exact.
      const float cells = float(
          std::max<int64_t>(alg == ps_pooling_avg_include_padding ? volume : run.tap_count, 1));
      Epilogue divide = bound.epilogue;
      divide.steps[divide.step_count++] = {ps_binary_div, 0, 0, 1, {&cells, false}, 0};
      run.out.epilogue = &divide;
      kernels.pool_sum(run);
    };
    windows.run(args, nullptr, out, std::cref(average));
  };
}

}  // namespace primserve
