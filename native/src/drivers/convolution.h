// Vectorised convolutions. All want channels last; pixels may lie further apart than their
// channels.
#pragma once

#include "drivers/epilogue.h"
#include "drivers/window.h"

namespace primserve {

// The extents of a forward convolution or deconvolution, with channels counted per group.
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

// Settles src, bias and dst. Empty if their layouts or types, or the attributes, do not suit.
std::optional<EpiloguePlan> settle_activations(Request& request, bool takes_bf16 = false);

// Returns false if the caller asked for another algorithm.
bool settle_algorithm(ps_convolution_desc_t& op, ps_alg_kind_t alg);

// For each group, panels of [taps][inputs][tile_cols].
bool settle_panels(Desc& weights, bool grouped, const Kernels& kernels);

// [taps][channels]
bool settle_depthwise(Desc& weights);

// The order [groups][outputs][taps][inputs].
Order inputs_last(const Desc& weights, bool grouped);

// These take a forward convolution or deconvolution.
Runner plan_depthwise_convolution(Request& request, const Kernels& kernels);
Runner plan_winograd_convolution(Request& request, const Kernels& kernels);
Runner plan_gemm_convolution(Request& request, const Kernels& kernels);

// What they hand a deconvolution to, once its layouts are settled.
Runner plan_depthwise_deconvolution(Request& request, const Kernels& kernels,
                                    const Convolution& conv, const EpiloguePlan& epilogue);
Runner plan_gemm_deconvolution(Request& request, const Kernels& kernels, const Convolution& conv,
                               const EpiloguePlan& epilogue);

}  // namespace primserve
