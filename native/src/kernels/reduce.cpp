// Kernels that work along an axis: reductions and softmax.
#include "kernels/reduce.h"

#include "kernels/axis.h"
#include "kernels/entries.h"
#include "kernels/math.h"

namespace primserve::PS_ISA {
namespace {

// The mean of a nearly flat axis gets a second pass. Otherwise its rounding would be all that is
// left once it is subtracted, and a norm would magnify that.
template <class Axis>
Vec mean_of(Axis axis, const float* src) {
  const auto mean_from = [&](Vec centre) {
    return fold_axis(axis, 0, kAdd,
                     [=](int64_t at, int lanes) { return load(src + at, lanes) - centre; }) /
           float(axis.count);
  };
  const Vec mean = mean_from(Vec{}), first = axis.count ? axis.read_result(src) : Vec{};
  const Ints is_flat = abs(mean - first) < abs(first) * 0x1p-8f;
  return nonzero_lanes(is_flat) ? (is_flat ? mean + mean_from(mean) : mean) : mean;
}

template <class Axis>
Vec reduce_axis(Fold fold, Axis axis, const float* src, const float* dst) {
  const auto value = [=](int64_t at, int lanes) { return load(src + at, lanes); };
  switch (fold) {
    case Fold::kMax:
      return fold_axis(axis, -kInfinity, [](Vec a, Vec b) { return maximum(a, b); }, value);
    case Fold::kMin:
      return fold_axis(axis, kInfinity, [](Vec a, Vec b) { return minimum(a, b); }, value);
    case Fold::kSum: return fold_axis(axis, 0, kAdd, value);
    case Fold::kMean: return mean_of(axis, src);
    case Fold::kProduct: return fold_axis(axis, 1, [](Vec a, Vec b) { return a * b; }, value);
    case Fold::kSquaredDeviation: break;
  }
  const Vec centre = axis.read_result(dst);
  return fold_axis(axis, 0, kAdd, [=](int64_t at, int lanes) {
    const Vec deviation = value(at, lanes) - centre;
    return deviation * deviation;
  });
}

template <class Axis>
void softmax_axis(ps_alg_kind_t alg, Axis axis, const float* src, float* dst) {
  const auto value = [=](int64_t at, int lanes) { return load(src + at, lanes); };
  // This maximum may drop a NaN, which reaches the sum all the same.
  const Vec peak = fold_axis(axis, -kInfinity, [](Vec a, Vec b) { return max(b, a); }, value);
  const bool is_log = alg == ps_softmax_log;
  const Vec sum = fold_axis(axis, 0, kAdd, [=](int64_t at, int lanes) {
    const Vec shifted = value(at, lanes) - peak, power = softmax_exp(shifted);
    store(dst + at, is_log ? shifted : power, lanes);
    return power;
  });
  if (is_log) {
    const Vec log_sum = log(sum);
    return map_axis(axis, dst,
                    [=](int64_t at, int lanes) { return load(dst + at, lanes) - log_sum; });
  }
  const Vec factor = 1.f / sum;
  const Bits kept = alg == ps_softmax_nan_as_zero ? Bits(sum == sum) : ~Bits{};
  map_axis(axis, dst,
           [=](int64_t at, int lanes) { return Vec(Bits(load(dst + at, lanes) * factor) & kept); });
}

}  // namespace

void reduce(Fold fold, const float* src, float* dst, Axes axes) {
  for_each_axis(axes, [=](auto axis, int64_t col) {
    store(dst + col, reduce_axis(fold, axis, src + col, dst + col), axis.results());
  });
}

void softmax(ps_alg_kind_t alg, const float* src, float* dst, Axes axes) {
  for_each_axis(axes,
                [=](auto axis, int64_t col) { softmax_axis(alg, axis, src + col, dst + col); });
}

void softmax_backward(ps_alg_kind_t alg, const float* dst, const float* diff_dst, float* diff_src,
                      Axes axes) {
  const bool is_log = alg == ps_softmax_log;
  for_each_axis(axes, [=](auto axis, int64_t col) {
    const auto y = [=](int64_t at, int lanes) { return load(dst + col + at, lanes); };
    const auto dy = [=](int64_t at, int lanes) { return load(diff_dst + col + at, lanes); };
    const Vec sum = fold_axis(axis, 0, kAdd, [=](int64_t at, int lanes) {
      return is_log ? dy(at, lanes) : dy(at, lanes) * y(at, lanes);
    });
    map_axis(axis, diff_src + col, [=](int64_t at, int lanes) {
      return is_log ? dy(at, lanes) - exp(y(at, lanes)) * sum
                    : y(at, lanes) * (dy(at, lanes) - sum);
    });
  });
}

constexpr ReduceKernels reduce_kernels = {
    .reduce = reduce,
    .softmax = softmax,
    .softmax_backward = softmax_backward,
};

}  // namespace primserve::PS_ISA
