#include "primitives/reference.h"

#include <numbers>

namespace primserve {
namespace {

// Unlike std::clamp it lets NaN through, and allows bounds in any order.
double clamped(double x, double low, double high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return clamped(x, 0, INFINITY) + std::log1p(std::exp(-std::abs(x))); }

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

double eltwise_value(ps_alg_kind_t alg, double x, double alpha, double beta) {
  using std::numbers::pi, std::numbers::sqrt2;
  switch (alg) {
    case ps_eltwise_relu: return alpha == 0 ? clamped(x, 0, INFINITY) : x > 0 ? x : alpha * x;
    case ps_eltwise_tanh: return std::tanh(x);
    case ps_eltwise_elu: return x > 0 ? x : alpha * std::expm1(x);
    case ps_eltwise_square: return x * x;
    case ps_eltwise_abs: return std::abs(x);
    case ps_eltwise_sqrt: return std::sqrt(clamped(x, 0, INFINITY));
    case ps_eltwise_linear: return alpha * x + beta;
    case ps_eltwise_bounded_relu: return clamped(x, 0, alpha);
    case ps_eltwise_clip: return clamped(x, alpha, beta);
    case ps_eltwise_soft_relu: return softplus(x);
    case ps_eltwise_logistic: return logistic(x);
    case ps_eltwise_exp: return std::exp(x);
    case ps_eltwise_log: return std::log(x);
    case ps_eltwise_erf: return std::erf(x);
    case ps_eltwise_round: return std::nearbyint(x);
    case ps_eltwise_floor: return std::floor(x);
    case ps_eltwise_ceil: return std::ceil(x);
    case ps_eltwise_sin: return std::sin(x);
    case ps_eltwise_cos: return std::cos(x);
    case ps_eltwise_swish: return x * logistic(alpha * x);
    case ps_eltwise_mish: return x * std::tanh(softplus(x));
    case ps_eltwise_gelu_erf: return x == -INFINITY ? 0 : x * std::erfc(-x / sqrt2) / 2;
    case ps_eltwise_gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x))) / 2;
    case ps_eltwise_hardsigmoid: return clamped(alpha * x + beta, 0, 1);
    case ps_eltwise_hardswish: return x * clamped(x / 6 + 0.5, 0, 1);
    case ps_eltwise_pow: return alpha * (beta == 0.5 ? std::sqrt(x) : std::pow(x, beta));
    default: return NAN;
  }
}

void write_results(const Args& args, const Attributes& attr, int threads, const Desc& dst,
                   const std::function<double(const Index&)>& value) {
  const Tensor y(args, PS_ARG_DST, dst);
  const bool rounds_down = attr.round_mode == ps_round_down && dst.data_type != ps_f32;
  for_each_index(threads, dst, [&](const Index& index) {
    double v = value(index) * output_scale(attr, dst, index);
    int role = PS_ARG_POST_OP_SRC;
    for (const PostOp& op : attr.post_ops.entries) {
      if (op.kind == ps_sum) v += op.scale * y.at(index);
      if (op.kind == ps_eltwise) v = op.scale * eltwise_value(op.alg, v, op.alpha, op.beta);
      if (op.kind == ps_binary) v = binary_value(op.alg, v, Tensor(args, role, op.src).at(index));
      ++role;
    }
    y.set(index, rounds_down ? std::floor(float(v)) : float(v));
  });
}

}  // namespace primserve
