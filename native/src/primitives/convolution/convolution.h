// Vectorised convolutions. All want channels last; pixels may lie further apart than their
// channels.
#pragma once

#include "gemm/epilogue.h"
#include "gemm/gemm.h"
#include "gemm/weights.h"
#include "tensor/window.h"

namespace primserve {

// The sizes of a forward convolution or deconvolution, with channels counted per group.
struct Convolution {
  explicit Convolution(const ps_convolution_desc_t& op)
      : transposed(op.primitive_kind == ps_deconvolution),
        grouped(op.weights_desc.ndims > op.src_desc.ndims),
        groups(grouped ? op.weights_desc.dims[0] : 1),
        outputs(op.weights_desc.dims[grouped]),
        inputs(op.weights_desc.dims[grouped + 1]),
        window(transposed ? op.dst_desc : op.src_desc, transposed ? op.src_desc : op.dst_desc,
               op.weights_desc.dims + grouped + 2, op.strides, op.dilates, op.padding) {}

  bool is_depthwise() const { return grouped && inputs == 1 && outputs == 1; }

  bool is_pointwise() const {
    return std::ranges::all_of(window.axes, [](const WindowAxis& a) {
      return a.kernel == 1 && a.stride == 1 && a.pad == 0 && a.input == a.output;
    });
  }

  bool suits_winograd() const {
    const auto suits = [](const WindowAxis& a) {
      return a.kernel == 3 && a.stride == 1 && a.spacing == 1;
    };
    return window.rank == 2 && suits(window.axes[1]) && suits(window.axes[2]);
  }

  // Without strides, a deconvolution is a convolution with its taps in reverse order. If so, this
  // makes the window that convolution's, and returns true.
  bool mirror(const Desc& src);

  bool transposed;  // a deconvolution, whose window slides over dst
  bool grouped;     // the weights have a leading axis of groups
  int64_t groups;
  int64_t outputs;
  int64_t inputs;
  Window window;
};

// Resolves src, bias and dst to channels last. Empty if their layouts or types, or the attributes,
// do not suit.
std::optional<EpiloguePlan> resolve_activations(Request& request);
// The same for bias and dst alone.
std::optional<EpiloguePlan> resolve_results(Request& request);

// Returns false if the caller asked for another algorithm.
bool resolve_algorithm(ps_convolution_desc_t& op, ps_alg_kind_t alg);

// Packs the weights for a GEMM of each group. NULL if they have another layout, or no kernel takes
// them.
const WeightKind* resolve_panels(ps_convolution_desc_t& op, const Kernels& kernels);
// [taps][channels]
bool resolve_depthwise(Desc& weights);

// The order [groups][outputs][taps][inputs].
Order inputs_last(const Desc& weights, bool grouped);

// These take a forward convolution or deconvolution.
Runner plan_depthwise_convolution(Request& request, const Kernels& kernels);
Runner plan_winograd_convolution(Request& request, const Kernels& kernels);
Runner plan_gemm_convolution(Request& request, const Kernels& kernels);
Runner reference_data(Request& request, const Kernels&);
Runner plan_int8_convolution(Request& request, const Kernels& kernels);
Runner plan_int8_winograd(Request& request, const Kernels& kernels);
Runner plan_int8_depthwise(Request& request, const Kernels& kernels);

// These take a forward convolution, and write PS_ARG_WEIGHTS from PS_ARG_SRC and PS_ARG_DST.
Runner reference_weights(Request& request, const Kernels&);
Runner plan_depthwise_weights(Request& request, const Kernels& kernels);
Runner plan_gemm_weights(Request& request, const Kernels& kernels);

// The planners above hand a strided deconvolution to these, once its layouts are resolved.
Runner plan_depthwise_deconvolution(Request& request, const Kernels& kernels,
                                    const Convolution& conv, const EpiloguePlan& epilogue);
Runner plan_gemm_deconvolution(Request& request, const Kernels& kernels, const Convolution& conv,
                               const EpiloguePlan& epilogue);
// For windows that tile dst. Empty if they do not, or if it would be slower.
Runner plan_subpixel_deconvolution(Request& request, const Kernels& kernels,
                                   const Convolution& conv, const EpiloguePlan& epilogue);

}  // namespace primserve
