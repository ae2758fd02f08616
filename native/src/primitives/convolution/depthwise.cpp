// Depthwise convolution, on the window kernel.
#include "kernels/convert.h"
#include "kernels/window.h"
#include "primitives/convolution/convolution.h"
#include "tensor/channel_windows.h"
#include "tensor/quantization.h"

namespace primserve {
namespace {

// The kernel sums in f32, which is exact up to 2^24: this many products of 255 and 128.
constexpr int64_t kMaxInt8Taps = 512;

Runner plan_depthwise(Request& request, const Kernels& kernels, bool is_int8) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto epilogue = resolve_activations(request);
  const Convolution conv(op);
  if (!epilogue || !conv.is_depthwise() || is_8_bit(op.src_desc) != is_int8 ||
      op.weights_desc.data_type != (is_int8 ? ps_s8 : ps_f32) ||
      !resolve_algorithm(op, ps_convolution_direct) || !resolve_depthwise(op.weights_desc)) {
    return {};
  }
  // An s32 result would show the rounding of its bias to f32.
  if (is_int8 &&
      (conv.transposed || conv.window.volume() > kMaxInt8Taps || op.dst_desc.data_type == ps_s32))
    return {};
  if (conv.transposed) return plan_depthwise_deconvolution(request, kernels, conv, *epilogue);

  const int64_t count = is_int8 ? element_count(op.weights_desc) : 0,
                widened = request.reserve_scratch(count);
  return
      [=, &kernels, windows = ChannelWindows(request, conv.window, conv.groups)](const Args& args) {
        if (is_int8)
          kernels.convert->from_integers({ps_s8, 1, 0, false}, args.get<void>(PS_ARG_WEIGHTS),
                                         args.scratch(widened), count);
        const Epilogue bound = epilogue->bind(args);
        windows.run(args, is_int8 ? args.scratch(widened) : args.get(PS_ARG_WEIGHTS),
                    epilogue->output(args, bound), kernels.window->depthwise);
      };
}

}  // namespace

Runner plan_depthwise_convolution(Request& request, const Kernels& kernels) {
  return plan_depthwise(request, kernels, false);
}
Runner plan_int8_depthwise(Request& request, const Kernels& kernels) {
  return plan_depthwise(request, kernels, true);
}

}  // namespace primserve
