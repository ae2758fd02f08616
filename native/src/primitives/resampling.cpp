#include <climits>

#include "primitives/layer.h"
#include "tensor/layout.h"
#include "tensor/stencil.h"

namespace primserve {
namespace {

using Op = ps_resampling_desc_t;

// What is read and what is written: src and dst, or diff_dst and diff_src.
template <class AnyOp>
auto ends(AnyOp& op) {
  return goes_backward(op.prop_kind) ? std::tie(op.diff_dst_desc, op.diff_src_desc)
                                     : std::tie(op.src_desc, op.dst_desc);
}

int input_role(const Op& op) { return goes_backward(op.prop_kind) ? PS_ARG_DIFF_DST : PS_ARG_SRC; }
int output_role(const Op& op) { return goes_backward(op.prop_kind) ? PS_ARG_DIFF_SRC : PS_ARG_DST; }

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const bool backward = goes_backward(op.prop_kind);
  if (!backward) check_forward(op.prop_kind);
  check_algorithm(ps_resampling, op.alg_kind);
  const Desc &src = backward ? op.diff_src_desc : op.src_desc,
             &dst = backward ? op.diff_dst_desc : op.dst_desc;
  check(src, "src");
  check(dst, "dst");
  require(src.ndims >= 3 && src.ndims <= 5 && dst.ndims == src.ndims &&
              std::equal(src.dims, src.dims + 2, dst.dims),
          "src ", src, " and dst ", dst,
          " need the same batch and channels, and 1 to 3 spatial dimensions");
  require(element_count(src, 2) || !element_count(dst, 2), "cannot resample the empty ", src,
          " to ", dst);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  const auto [in, out] = ends(op);
  return {{input_role(op), in}, {output_role(op), out, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  const auto [in, out] = ends(op);
  return join(ps_prop_kind2str(op.prop_kind), ",fin:", format_name(in), " fout:", format_name(out),
              ",alg:", ps_alg_kind2str(op.alg_kind), ",", shape_text(in), ":", shape_text(out));
}

// Coordinates are exact fractions, so that rounding never picks the wrong neighbour.
AxisTaps axis_taps(ps_alg_kind_t alg, int64_t input, int64_t output) {
  const bool corners =
      alg == ps_resampling_nearest_align_corners || alg == ps_resampling_linear_align_corners;
  const bool nearest = alg == ps_resampling_nearest || alg == ps_resampling_nearest_align_corners;
  const int64_t denominator = corners ? std::max<int64_t>(output - 1, 1) : 2 * output;
  AxisTaps taps(output);
  for (int64_t out = 0; out < output && input; ++out) {
    const int64_t at = std::clamp<int64_t>(
        corners ? out * (input - 1) : (2 * out + 1) * input - output, 0, (input - 1) * denominator);
    const int64_t lower = at / denominator, rest = at % denominator;
    const double part = double(rest) / double(denominator);
    if (nearest || rest == 0) {
      taps[out] = {{lower + (2 * rest >= denominator), 1}};
    } else {
      taps[out] = {{lower, 1 - part}, {lower + 1, part}};
    }
  }
  return taps;
}

std::vector<AxisTaps> spatial_taps(const Op& op) {
  const auto [in, out] = ends(op);
  std::vector<AxisTaps> axes;
  for (int axis = 2; axis < in.ndims; ++axis) {
    const int64_t from = in.dims[axis], to = out.dims[axis];
    axes.push_back(goes_backward(op.prop_kind) ? transposed(axis_taps(op.alg_kind, to, from), to)
                                               : axis_taps(op.alg_kind, from, to));
  }
  return axes;
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  const auto [in, out] = ends(op);
  resolve_layout(in, channels_last(in.ndims));
  resolve_layout(out, channels_last(out.ndims));
  if (!is_contiguous(in, 1) || !is_contiguous(out, 1) || !all_f32({&in, &out})) return {};
  const auto pixel_stride = row_stride(out, out, 1);
  if (!pixel_stride) return {};
  return [stencil = Stencil(request, spatial_taps(op), in), from = input_role(op),
          to = output_role(op), stride = *pixel_stride, &kernels](const Args& args) {
    stencil.weighted_sum(kernels, args, args.get(from), {args.get(to), stride, nullptr, 0, 0});
  };
}

double weighted_sum(const Tensor& x, const std::vector<AxisTaps>& axes, Index at, size_t axis = 0) {
  if (axis == axes.size()) return x.at(at);
  double sum = 0;
  for (const AxisTap& tap : axes[axis][at[2 + axis]]) {
    at[2 + axis] = tap.from;
    sum += tap.weight * weighted_sum(x, axes, at, axis + 1);
  }
  return sum;
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_layer(std::get<0>(ends(op)), std::get<1>(ends(op)));
  return [op, axes = spatial_taps(op), threads = request.threads](const Args& args) {
    const auto [in, out] = ends(op);
    const Tensor x(args, input_role(op), in), y(args, output_role(op), out);
    for_each_index(threads, out, [&](const Index& at) { y.set(at, weighted_sum(x, axes, at)); });
  };
}

const Registration kFamily({
    .kind = ps_resampling,
    .op_query = ps_query_resampling_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::src_desc, &Op::diff_src_desc, &Op::dst_desc, &Op::diff_dst_desc>,
    .algorithms = {ps_resampling_nearest, ps_resampling_linear, ps_resampling_nearest_align_corners,
                   ps_resampling_linear_align_corners},
    .data_types = {ps_f32},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised}},
    .reference = reference,
    .prop_kinds = {ps_forward_training, ps_forward_inference, ps_backward_data},
});

}  // namespace
}  // namespace primserve
