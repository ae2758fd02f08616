// Depthwise convolution, on the window kernel.
#include "kernels/window.h"
#include "primitives/convolution/convolution.h"
#include "tensor/channel_windows.h"

namespace primserve {

Runner plan_depthwise_convolution(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto epilogue = resolve_activations(request);
  const Convolution conv(op);
  if (!epilogue || !conv.is_depthwise() || !all_f32({&op.src_desc, &op.weights_desc}) ||
      !resolve_algorithm(op, ps_convolution_direct) || !resolve_depthwise(op.weights_desc)) {
    return {};
  }
  if (conv.transposed) return plan_depthwise_deconvolution(request, kernels, conv, *epilogue);

  return
      [=, &kernels, windows = ChannelWindows(request, conv.window, conv.groups)](const Args& args) {
        const Epilogue bound = epilogue->bind(args);
        windows.run(args, args.get(PS_ARG_WEIGHTS), epilogue->output(args, bound),
                    kernels.window->depthwise);
      };
}

}  // namespace primserve
