#include "primitives/reference.h"

namespace primserve {
namespace {

double output_scale(const Attributes& attr, const Desc& dst, const Index& index) {
  int64_t position = 0;
  for (int axis = 0; axis < dst.ndims; ++axis) {
    if (attr.scale_mask >> axis & 1) position = position * dst.dims[axis] + index[axis];
  }
  return attr.scales[position];
}

}  // namespace

Index unravel(const Desc& desc, int64_t position) {
  Index index = {};
  for (int axis = desc.ndims - 1; axis >= 0; --axis) {
    index[axis] = position % desc.dims[axis];
    position /= desc.dims[axis];
  }
  return index;
}

void write_results(const Args& args, const Attributes& attr, int threads, const Desc& dst,
                   const std::function<double(const Index&)>& value) {
  const Tensor y(args, PS_ARG_DST, dst);
  const bool rounds_down = attr.round_mode == ps_round_down && !is_float(dst.data_type);
  // Scales and post-ops work in f32. Without them, a large integer keeps all its digits.
  const bool in_f32 = attr.has_scales() || !attr.post_ops.entries.empty();
  for_each_index(threads, dst, [&](const Index& index) {
    double v = value(index) * output_scale(attr, dst, index);
    int role = PS_ARG_POST_OP_SRC;
    for (const PostOp& op : attr.post_ops.entries) {
      if (op.kind == ps_sum) v += op.scale * y.at(index);
      if (op.kind == ps_eltwise) v = op.scale * eltwise_value(op.alg, v, op.alpha, op.beta);
      if (op.kind == ps_binary) v = binary_value(op.alg, v, Tensor(args, role, op.src).at(index));
      ++role;
    }
    if (in_f32) v = float(v);
    if (attr.quantization_of(PS_ARG_DST).role) {
      const Quantizers q(args, attr);
      v = float(v) / float(q.scale(PS_ARG_DST, index));
      v = (v != v        ? 0
           : rounds_down ? std::floor(v)
                         : std::nearbyint(v)) +
          q.zero(PS_ARG_DST, index);
    }
    y.set(index, rounds_down ? std::floor(v) : v);
  });
}

}  // namespace primserve
