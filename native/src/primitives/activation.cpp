#include "primitives/activation.h"

#include <cmath>
#include <numbers>

namespace primserve {
namespace {

using std::numbers::pi, std::numbers::sqrt2;

// Unlike std::clamp it lets NaN through, and allows bounds in any order.
double clamped(double x, double low, double high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return clamped(x, 0, INFINITY) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

double eltwise_value(ps_alg_kind_t alg, double x, double alpha, double beta) {
  switch (alg) {
    case ps_eltwise_relu_use_dst_for_bwd:
    case ps_eltwise_relu: return alpha == 0 ? clamped(x, 0, INFINITY) : x > 0 ? x : alpha * x;
    case ps_eltwise_tanh_use_dst_for_bwd:
    case ps_eltwise_tanh: return std::tanh(x);
    case ps_eltwise_elu_use_dst_for_bwd:
    case ps_eltwise_elu: return x > 0 ? x : alpha * std::expm1(x);
    case ps_eltwise_square: return x * x;
    case ps_eltwise_abs: return std::abs(x);
    case ps_eltwise_sqrt: return std::sqrt(clamped(x, 0, INFINITY));
    case ps_eltwise_sqrt_use_dst_for_bwd: return std::sqrt(x);
    case ps_eltwise_linear: return alpha * x + beta;
    case ps_eltwise_bounded_relu: return clamped(x, 0, alpha);
    case ps_eltwise_clip_v2_use_dst_for_bwd:
    case ps_eltwise_clip_v2:
    case ps_eltwise_clip: return clamped(x, alpha, beta);
    case ps_eltwise_soft_relu: return softplus(x);
    case ps_eltwise_soft_relu_v2: return softplus(alpha * x) / alpha;
    case ps_eltwise_logsigmoid: return -softplus(-x);
    case ps_eltwise_logistic_use_dst_for_bwd:
    case ps_eltwise_logistic: return logistic(x);
    case ps_eltwise_exp_use_dst_for_bwd:
    case ps_eltwise_exp: return std::exp(x);
    case ps_eltwise_log: return std::log(x);
    case ps_eltwise_erf: return std::erf(x);
    case ps_eltwise_round: return std::nearbyint(x);
    case ps_eltwise_floor: return std::floor(x);
    case ps_eltwise_ceil: return std::ceil(x);
    case ps_eltwise_sin: return std::sin(x);
    case ps_eltwise_cos: return std::cos(x);
    case ps_eltwise_atan: return std::atan(x);
    case ps_eltwise_expm1: return std::expm1(x);
    case ps_eltwise_log1p: return std::log1p(x);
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

double eltwise_slope(ps_alg_kind_t alg, double x, double alpha, double beta) {
  switch (alg) {
    case ps_eltwise_relu_use_dst_for_bwd:
    case ps_eltwise_relu: return x > 0 ? 1 : alpha;
    case ps_eltwise_tanh: x = std::tanh(x); [[fallthrough]];
    case ps_eltwise_tanh_use_dst_for_bwd: return 1 - x * x;
    case ps_eltwise_elu: return x > 0 ? 1 : alpha * std::exp(x);
    case ps_eltwise_elu_use_dst_for_bwd: return x > 0 ? 1 : x + alpha;
    case ps_eltwise_square: return 2 * x;
    case ps_eltwise_abs: return x > 0 ? 1 : x < 0 ? -1 : x;
    case ps_eltwise_sqrt: return x > 0 ? 0.5 / std::sqrt(x) : 0;
    case ps_eltwise_sqrt_use_dst_for_bwd: return 0.5 / x;
    case ps_eltwise_linear: return alpha;
    case ps_eltwise_bounded_relu: return x > 0 && x < alpha;
    case ps_eltwise_clip: return x > alpha && x <= beta;
    case ps_eltwise_clip_v2_use_dst_for_bwd:
    case ps_eltwise_clip_v2: return x > alpha && x < beta;
    case ps_eltwise_soft_relu: return logistic(x);
    case ps_eltwise_soft_relu_v2: return logistic(alpha * x);
    case ps_eltwise_logsigmoid: return logistic(-x);
    case ps_eltwise_logistic: return logistic(x) * logistic(-x);
    case ps_eltwise_logistic_use_dst_for_bwd: return x * (1 - x);
    case ps_eltwise_expm1:
    case ps_eltwise_exp: return std::exp(x);
    case ps_eltwise_exp_use_dst_for_bwd: return x;
    case ps_eltwise_log: return 1 / x;
    case ps_eltwise_erf: return 2 / std::sqrt(pi) * std::exp(-x * x);
    case ps_eltwise_round:
    case ps_eltwise_floor:
    case ps_eltwise_ceil: return 0;
    case ps_eltwise_sin: return std::cos(x);
    case ps_eltwise_cos: return -std::sin(x);
    case ps_eltwise_atan: return 1 / (1 + x * x);
    case ps_eltwise_log1p: return 1 / (1 + x);
    case ps_eltwise_swish: return logistic(alpha * x) * (1 + alpha * x * logistic(-alpha * x));
    case ps_eltwise_mish: {
      const double t = std::tanh(softplus(x));
      return t + x * logistic(x) * (1 - t * t);
    }
    case ps_eltwise_gelu_erf:
      return std::erfc(-x / sqrt2) / 2 + x * std::exp(-x * x / 2) / std::sqrt(2 * pi);
    case ps_eltwise_gelu_tanh: {
      const double t = std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x));
      return (1 + t + x * (1 - t * t) * std::sqrt(2 / pi) * (1 + 3 * 0.044715 * x * x)) / 2;
    }
    case ps_eltwise_hardsigmoid: {
      // In f32, where a slope of 0.2 meets its corner at 2.5 and not just before.
      const float inner = float(alpha * x) + float(beta);
      return inner > 0 && inner < 1 ? alpha : 0;
    }
    case ps_eltwise_hardswish: return x <= -3 ? 0 : x >= 3 ? 1 : x / 3 + 0.5;
    case ps_eltwise_pow: return beta == 0 ? 0 : alpha * beta * std::pow(x, beta - 1);
    default: return NAN;
  }
}

}  // namespace primserve
