// Kernels that work on one row, element by element.
#include "kernels/elementwise.h"

#include "kernels/entries.h"
#include "kernels/math.h"

namespace primserve::PS_ISA {
namespace {

PS_INLINE Vec values_of(Operand operand, int64_t index, int lanes) {
  return operand.varies ? load(operand.data + index, lanes) : splat(*operand.data);
}

Vec whole_power(Vec x, int exponent) {
  Vec result = splat(1);
  if (exponent < 0) x = 1.f / x;
  for (int left = exponent < 0 ? -exponent : exponent; left; left /= 2, x *= x) {
    if (left % 2) result *= x;
  }
  return result;
}

Vec any_power(Vec x, float exponent) {
  if (round(splat(exponent))[0] != exponent) return exp(log(x == -kInfinity ? -x : x) * exponent);
  const Vec magnitude = exp(log(abs(x)) * exponent);
  const bool is_odd = round(splat(exponent / 2))[0] != exponent / 2;
  return is_odd ? with_sign_of(x, magnitude) : magnitude;
}

// Calls map(function) with the best way to factor * x^exponent.
template <class Map>
PS_INLINE void map_power(float factor, float exponent, Map map) {
  if (exponent == 0.5f) return map([=](Vec x) { return sqrt(x) * factor; });
  if (exponent == 2) return map([=](Vec x) { return x * x * factor; });
  // A few multiplications are exact where exp and log would not be.
  if (exponent >= -8 && exponent <= 8 && exponent == float(int(exponent))) {
    return map([=](Vec x) { return whole_power(x, int(exponent)) * factor; });
  }
  map([=](Vec x) { return any_power(x, exponent) * factor; });
}

// (1 + tanh u) / 2 is logistic(2 u), and in GELU 2 u = 2 sqrt(2 / pi) (x + 0.044715 x^3).
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.0713548163f;

}  // namespace

void eltwise_rows(const PostOpArgs& op, const float* src, float* dst, int64_t rows, int64_t cols,
                  int64_t stride) {
  // Rows without gaps are one long row, which fills the vectors.
  if (cols == stride) cols *= rows, rows = 1;
  const float alpha = op.alpha, beta = op.beta, scale = op.scale;
  const auto map = [=](auto function) {
    for (int64_t row = 0; row < rows; ++row) {
      for_each_vector(cols, [=, first = row * stride](int64_t i, int lanes) {
        store(dst + first + i, function(load(src + first + i, lanes)) * scale, lanes);
      });
    }
  };
  switch (op.alg) {
    case ps_eltwise_relu_use_dst_for_bwd:
    case ps_eltwise_relu:
      if (alpha == 0) return map([](Vec x) { return max(Vec{}, x); });
      return map([=](Vec x) { return x > 0.f ? x : x * alpha; });
    case ps_eltwise_tanh_use_dst_for_bwd:
    case ps_eltwise_tanh: return map([](Vec x) { return tanh(x); });
    case ps_eltwise_elu_use_dst_for_bwd:
    case ps_eltwise_elu: return map([=](Vec x) { return x > 0.f ? x : expm1(x) * alpha; });
    case ps_eltwise_square: return map([](Vec x) { return x * x; });
    case ps_eltwise_abs: return map([](Vec x) { return abs(x); });
    case ps_eltwise_sqrt: return map([](Vec x) { return sqrt(max(Vec{}, x)); });
    case ps_eltwise_sqrt_use_dst_for_bwd: return map([](Vec x) { return sqrt(x); });
    case ps_eltwise_linear: return map([=](Vec x) { return fma(x, splat(alpha), splat(beta)); });
    case ps_eltwise_bounded_relu: return map([=](Vec x) { return clamp(x, 0, alpha); });
    case ps_eltwise_clip_v2_use_dst_for_bwd:
    case ps_eltwise_clip_v2:
    case ps_eltwise_clip: return map([=](Vec x) { return clamp(x, alpha, beta); });
    case ps_eltwise_soft_relu: return map([](Vec x) { return softplus(x); });
    case ps_eltwise_soft_relu_v2: return map([=](Vec x) { return softplus(x * alpha) / alpha; });
    case ps_eltwise_logsigmoid: return map([](Vec x) { return -softplus(-x); });
    case ps_eltwise_logistic_use_dst_for_bwd:
    case ps_eltwise_logistic: return map([](Vec x) { return logistic(x); });
    case ps_eltwise_exp_use_dst_for_bwd:
    case ps_eltwise_exp: return map([](Vec x) { return exp(x); });
    case ps_eltwise_log: return map([](Vec x) { return log(x); });
    case ps_eltwise_erf: return map([](Vec x) { return erf(x); });
    case ps_eltwise_round: return map([](Vec x) { return round(x); });
    case ps_eltwise_floor: return map([](Vec x) { return floor(x); });
    case ps_eltwise_ceil: return map([](Vec x) { return -floor(-x); });
    case ps_eltwise_sin: return map([](Vec x) { return sinusoid<false>(x); });
    case ps_eltwise_cos: return map([](Vec x) { return sinusoid<true>(x); });
    case ps_eltwise_atan: return map([](Vec x) { return atan(x); });
    case ps_eltwise_expm1: return map([](Vec x) { return unbounded_expm1(x); });
    case ps_eltwise_log1p: return map([](Vec x) { return log1p(x); });
    case ps_eltwise_swish: return map([=](Vec x) { return x / one_plus_exp(x * -alpha); });
    case ps_eltwise_mish: return map([](Vec x) { return x * tanh(softplus(x)); });
    case ps_eltwise_gelu_erf: return map([](Vec x) { return gelu(x); });
    case ps_eltwise_gelu_tanh:
      return map(
          [](Vec x) { return x / one_plus_exp(x * polynomial(x * x, -kGeluLinear, -kGeluCubic)); });
    case ps_eltwise_hardsigmoid: return map([=](Vec x) { return clamp(x * alpha + beta, 0, 1); });
    case ps_eltwise_hardswish:
      return map([](Vec x) { return x * clamp(x * (1 / 6.f) + 0.5f, 0, 1); });
    case ps_eltwise_pow: return map_power(alpha, beta, map);
    default: return;
  }
}

void eltwise(const PostOpArgs& op, const float* src, float* dst, int64_t count) {
  eltwise_rows(op, src, dst, 1, count, count);
}

void eltwise_backward(const PostOpArgs& op, const float* saved, const float* diff_dst,
                      float* diff_src, int64_t count) {
  const float alpha = op.alpha, beta = op.beta;
  // Where the function is flat, not even an infinite gradient gets through.
  const auto map = [=](auto derivative) {
    for_each_vector(count, [=](int64_t i, int lanes) {
      const Vec slope = derivative(load(saved + i, lanes));
      store(diff_src + i, slope == 0.f ? Vec{} : slope * load(diff_dst + i, lanes), lanes);
    });
  };
  const Vec one = splat(1), zero = {};
  const auto between = [=](float low, Vec x, float high) {
    return (x > low) & (x < high) ? one : zero;
  };
  if (const Operand slopes = op.operand; slopes.data) {
    return for_each_vector(count, [=](int64_t i, int lanes) {
      const Vec slope = load(saved + i, lanes) > 0.f ? one : values_of(slopes, i, lanes);
      store(diff_src + i, slope * load(diff_dst + i, lanes), lanes);
    });
  }
  switch (op.alg) {
    case ps_eltwise_relu_use_dst_for_bwd:
    case ps_eltwise_relu: return map([=](Vec x) { return x > 0.f ? one : splat(alpha); });
    case ps_eltwise_tanh: return map([](Vec x) { return 4.f * logistic_slope(x * 2.f); });
    case ps_eltwise_tanh_use_dst_for_bwd: return map([](Vec y) { return (1.f - y) * (1.f + y); });
    case ps_eltwise_elu: return map([=](Vec x) { return x > 0.f ? one : exp(x) * alpha; });
    case ps_eltwise_elu_use_dst_for_bwd:
      return map([=](Vec y) { return y > 0.f ? one : y + alpha; });
    case ps_eltwise_square: return map([](Vec x) { return x + x; });
    case ps_eltwise_abs: return map([=](Vec x) { return x > 0.f ? one : x < 0.f ? -one : x; });
    case ps_eltwise_sqrt: return map([=](Vec x) { return x > 0.f ? 0.5f / sqrt(x) : zero; });
    case ps_eltwise_sqrt_use_dst_for_bwd: return map([](Vec y) { return 0.5f / y; });
    case ps_eltwise_linear: return map([=](Vec) { return splat(alpha); });
    case ps_eltwise_bounded_relu: return map([=](Vec x) { return between(0, x, alpha); });
    case ps_eltwise_clip: return map([=](Vec x) { return (x > alpha) & (x <= beta) ? one : zero; });
    case ps_eltwise_clip_v2_use_dst_for_bwd:
    case ps_eltwise_clip_v2: return map([=](Vec x) { return between(alpha, x, beta); });
    case ps_eltwise_soft_relu: return map([](Vec x) { return logistic(x); });
    case ps_eltwise_soft_relu_v2: return map([=](Vec x) { return logistic(x * alpha); });
    case ps_eltwise_logsigmoid: return map([](Vec x) { return logistic(-x); });
    case ps_eltwise_logistic: return map([](Vec x) { return logistic_slope(x); });
    case ps_eltwise_logistic_use_dst_for_bwd: return map([](Vec y) { return y * (1.f - y); });
    case ps_eltwise_expm1:
    case ps_eltwise_exp: return map([](Vec x) { return exp(x); });
    case ps_eltwise_exp_use_dst_for_bwd: return map([](Vec y) { return y; });
    case ps_eltwise_log: return map([](Vec x) { return 1.f / x; });
    case ps_eltwise_erf: return map([](Vec x) { return bounded_exp(-x * x) * 1.12837917f; });
    case ps_eltwise_round:
    case ps_eltwise_floor:
    case ps_eltwise_ceil: return map([=](Vec) { return zero; });
    case ps_eltwise_sin: return map([](Vec x) { return sinusoid<true>(x); });
    case ps_eltwise_cos: return map([](Vec x) { return -sinusoid<false>(x); });
    case ps_eltwise_atan: return map([](Vec x) { return 1.f / (x * x + 1.f); });
    case ps_eltwise_log1p: return map([](Vec x) { return 1.f / (x + 1.f); });
    case ps_eltwise_swish:
      return map(
          [=](Vec x) { return logistic(x * alpha) + x * alpha * logistic_slope(x * alpha); });
    case ps_eltwise_mish:
      return map([](Vec x) {
        const Vec soft = softplus(x);
        return tanh(soft) + x * logistic(x) * (4.f * logistic_slope(soft * 2.f));
      });
    case ps_eltwise_gelu_erf:
      return map([](Vec x) {
        return centred_normal_cdf(x) + 0.5f + x * bounded_exp(x * x * -0.5f) * 0.39894228f;
      });
    case ps_eltwise_gelu_tanh:
      return map([](Vec x) {
        // Beyond this the slope is 0 or 1 to the last bit, and the cube might overflow.
        x = clamp(x, -12, 12);
        const Vec u = x * polynomial(x * x, kGeluLinear, kGeluCubic);
        return logistic(u) + x * logistic_slope(u) * polynomial(x * x, kGeluLinear, 3 * kGeluCubic);
      });
    case ps_eltwise_hardsigmoid:
      return map([=](Vec x) { return between(0, x * alpha + beta, 1) * alpha; });
    case ps_eltwise_hardswish:
      return map([=](Vec x) { return x <= -3.f ? zero : x >= 3.f ? one : x * (1 / 3.f) + 0.5f; });
    case ps_eltwise_pow: return map_power(alpha * beta, beta == 0 ? 0 : beta - 1, map);
    default: return;
  }
}

void binary_rows(ps_alg_kind_t alg, OperandRows a, OperandRows b, float* dst, int64_t dst_stride,
                 int64_t rows, int64_t cols) {
  const auto map = [=](auto function) {
    for (int64_t row = 0; row < rows; ++row) {
      const Operand x{a.data + row * a.stride, a.varies}, y{b.data + row * b.stride, b.varies};
      for_each_vector(cols, [=, to = dst + row * dst_stride](int64_t i, int lanes) {
        store(to + i, function(values_of(x, i, lanes), values_of(y, i, lanes)), lanes);
      });
    }
  };
  const Vec yes = splat(1), no = {};
  switch (alg) {
    case ps_binary_add: return map([](Vec x, Vec y) { return x + y; });
    case ps_binary_sub: return map([](Vec x, Vec y) { return x - y; });
    case ps_binary_mul: return map([](Vec x, Vec y) { return x * y; });
    case ps_binary_div: return map([](Vec x, Vec y) { return x / y; });
    case ps_binary_max: return map([](Vec x, Vec y) { return maximum(x, y); });
    case ps_binary_min: return map([](Vec x, Vec y) { return minimum(x, y); });
    case ps_binary_ge: return map([=](Vec x, Vec y) { return x >= y ? yes : no; });
    case ps_binary_gt: return map([=](Vec x, Vec y) { return x > y ? yes : no; });
    case ps_binary_le: return map([=](Vec x, Vec y) { return x <= y ? yes : no; });
    case ps_binary_lt: return map([=](Vec x, Vec y) { return x < y ? yes : no; });
    case ps_binary_eq: return map([=](Vec x, Vec y) { return x == y ? yes : no; });
    case ps_binary_ne: return map([=](Vec x, Vec y) { return x != y ? yes : no; });
    case ps_eltwise_relu: return map([](Vec x, Vec slope) { return x > 0.f ? x : x * slope; });
    default: return;
  }
}

void binary(ps_alg_kind_t alg, Operand a, Operand b, float* dst, int64_t count) {
  binary_rows(alg, {a.data, a.varies, 0}, {b.data, b.varies, 0}, dst, 0, 1, count);
}

void standardize(const float* src, Operand mean, float factor, Operand scale, Operand shift,
                 float* dst, int64_t count) {
  for_each_vector(count, [=](int64_t i, int lanes) {
    const Vec x = (load(src + i, lanes) - values_of(mean, i, lanes)) * factor;
    store(dst + i, fma(x, values_of(scale, i, lanes), values_of(shift, i, lanes)), lanes);
  });
}

constexpr ElementwiseKernels elementwise_kernels = {
    .eltwise = eltwise,
    .eltwise_rows = eltwise_rows,
    .eltwise_backward = eltwise_backward,
    .binary = binary,
    .binary_rows = binary_rows,
    .standardize = standardize,
};

}  // namespace primserve::PS_ISA
