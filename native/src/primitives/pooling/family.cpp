#include "gemm/epilogue.h"
#include "primitives/layer.h"
#include "primitives/pooling/pooling.h"

namespace primserve {
namespace {

using Op = ps_pooling_desc_t;

// The two tensors, or going backward their gradients.
auto& src_of(auto& op) { return goes_backward(op.prop_kind) ? op.diff_src_desc : op.src_desc; }
auto& dst_of(auto& op) { return goes_backward(op.prop_kind) ? op.diff_dst_desc : op.dst_desc; }

Window window_of(const Op& op) {
  return {src_of(op), dst_of(op), op.kernel, op.strides, op.dilates, op.padding};
}

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  if (!goes_backward(op.prop_kind)) check_forward(op.prop_kind);
  check_algorithm(ps_pooling, op.alg_kind);
  const Desc &src = src_of(op), &dst = dst_of(op);
  check(src, "src");
  check(dst, "dst");
  window_of(op);
  require(src.dims[1] == dst.dims[1], "src ", src, " and dst ", dst, " differ in channels");
}

// Training remembers which tap of each window won. The layout is fixed, since the two passes may
// have different ones.
Desc workspace(const Op& op) {
  if (op.prop_kind == ps_forward_inference || op.alg_kind != ps_pooling_max) return {};
  const Desc& dst = dst_of(op);
  return dense_desc(shape(dst), window_of(op).volume() < 256 ? ps_u8 : ps_s32,
                    channels_last(dst.ndims));
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  const bool backward = goes_backward(op.prop_kind);
  return {{backward ? PS_ARG_DIFF_SRC : PS_ARG_SRC, src_of(op), backward},
          {backward ? PS_ARG_DIFF_DST : PS_ARG_DST, dst_of(op), !backward},
          {PS_ARG_WORKSPACE, workspace(op), !backward}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc& src = src_of(op);
  return join(ps_prop_kind2str(op.prop_kind), ",fdata:", format_name(src),
              " fws:", format_name(workspace(op)), ",alg:", ps_alg_kind2str(op.alg_kind), ",mb",
              src.dims[0], "ic", src.dims[1], window_of(op).describe(false));
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  Desc &src = src_of(op), &dst = dst_of(op);
  if (!all_f32({&src, &dst})) return {};
  const ps_data_type_t winner_type = workspace(op).data_type;
  if (goes_backward(op.prop_kind) && op.alg_kind == ps_pooling_max && src.format != ps_any &&
      resolve_layout(src, row_major(src.ndims)) && resolve_layout(dst, row_major(dst.ndims))) {
    return Pooling{op.alg_kind, window_of(op), src, dst, 1, winner_type, true}.backward(request,
                                                                                        kernels);
  }
  const bool src_is_dense = resolve_layout(src, channels_last(src.ndims));
  resolve_layout(dst, channels_last(dst.ndims));
  const auto dst_stride = row_stride(dst, dst, 1);
  if (!dst_stride || !is_contiguous(src, 1) || !is_contiguous(dst, 1)) return {};
  const Pooling pooling{op.alg_kind, window_of(op), src, dst, *dst_stride, winner_type};
  if (!goes_backward(op.prop_kind)) return pooling.forward(request, kernels);
  return src_is_dense ? pooling.backward(request, kernels) : Runner();
}

int64_t tap_number(const Op& op, const Index& tap) {
  int64_t number = 0;
  for (int axis = 2; axis < src_of(op).ndims; ++axis)
    number = number * op.kernel[axis - 2] + tap[axis];
  return number;
}

double divisor(const Op& op, const Window& window, const Index& out) {
  int64_t cells = 0;
  window.for_each_tap(out, [&](const Index&, const Index&) { ++cells; });
  return double(op.alg_kind == ps_pooling_avg_include_padding ? window.volume()
                                                              : std::max<int64_t>(cells, 1));
}

void reference_forward(const Op& op, const Attributes& attr, const Desc& winners, int threads,
                       const Args& args) {
  const Window window = window_of(op);
  const Tensor x(args, PS_ARG_SRC, op.src_desc);
  write_results(args, attr, threads, op.dst_desc, [&](const Index& out) {
    double sum = 0, best = -INFINITY;
    int64_t cells = 0, winner = 0;
    window.for_each_tap(out, [&](const Index& in, const Index& tap) {
      const double value = Quantizers(args, attr).real(PS_ARG_SRC, out, x.at(in));
      sum += value;
      if (cells++ > 0 && (value <= best || best != best)) return;
      best = value;
      winner = tap_number(op, tap);
    });
    if (present(winners)) Tensor(args, PS_ARG_WORKSPACE, winners).set(out, winner);
    return op.alg_kind == ps_pooling_max ? best : sum / divisor(op, window, out);
  });
}

void reference_backward(const Op& op, const Desc& winners, int threads, const Args& args) {
  const Window window = window_of(op);
  const Tensor dy(args, PS_ARG_DIFF_DST, op.diff_dst_desc),
      dx(args, PS_ARG_DIFF_SRC, op.diff_src_desc), winner(args, PS_ARG_WORKSPACE, winners);
  for_each_index(threads, op.diff_src_desc, [&](const Index& in) { dx.set(in, 0.0); });
  Desc planes = op.diff_dst_desc;
  planes.ndims = 2;
  const Desc pixels = collapsed(collapsed(op.diff_dst_desc, 0), 1);
  for_each_index(threads, planes, [&](const Index& plane) {
    for_each_in_box(plane, pixels, [&](const Index& out) {
      const double share = dy.at(out) / (present(winners) ? 1 : divisor(op, window, out));
      window.for_each_tap(out, [&](const Index& in, const Index& tap) {
        if (!present(winners) || winner.at<int64_t>(out) == tap_number(op, tap))
          dx.set(in, dx.at(in) + share);
      });
    });
  });
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&src_of(op)});
  resolve_layout(dst_of(op), order_of(src_of(op)), block_of(src_of(op)));
  if (goes_backward(op.prop_kind))
    return std::bind_front(reference_backward, op, workspace(op), request.threads);
  return std::bind_front(reference_forward, op, request.attr, workspace(op), request.threads);
}

const Registration kFamily({
    .kind = ps_pooling,
    .op_query = ps_query_pooling_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::src_desc, &Op::diff_src_desc, &Op::dst_desc, &Op::diff_dst_desc>,
    .algorithms = {ps_pooling_max, ps_pooling_avg_include_padding, ps_pooling_avg_exclude_padding},
    .data_types = {ps_f32, ps_f64, ps_s32, ps_s16, ps_s8, ps_u8},
    .attributes = kQuantization,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised, kWindow},
                        {"simd_int8", plan_int8_pooling, kWindow, true}},
    .reference = reference,
    .prop_kinds = {ps_forward_training, ps_forward_inference, ps_backward_data},
});

}  // namespace
}  // namespace primserve
