#include "kernels/normalization.h"

#include "kernels/axis.h"
#include "kernels/entries.h"

namespace primserve::PS_ISA {
namespace {

// The rows stay in L1, so a second pass costs little.
void moments(NormRows src, bool centres, float* means, float* variances) {
  const auto mean_of = [=](int64_t row, auto term) {
    const float* x = src.data + row * src.length;
    const auto at = [=](int64_t offset, int lanes) { return term(load(x + offset, lanes)); };
    return fold_axis(Row{src.length}, 0, kAdd, at)[0] / float(src.length);
  };
  for (int64_t row = 0; row < src.count; ++row)
    means[row] = centres ? mean_of(row, [](Vec x) { return x; }) : 0;
  for (int64_t row = 0; row < src.count; ++row) {
    variances[row] = mean_of(row, [mean = means[row]](Vec x) { return (x - mean) * (x - mean); });
  }
}

void normalize(NormRows src, const float* means, const float* variances, float epsilon,
               Operand scale, Operand shift, float* dst) {
  for (int64_t row = 0; row < src.count; ++row) {
    const float mean = means[row], factor = 1 / __builtin_sqrtf(variances[row] + epsilon);
    const float* x = src.data + row * src.length;
    float* y = dst + row * src.length;
    for_each_vector(src.length, [=](int64_t at, int lanes) {
      const auto values = [=](Operand each) {
        return each.varies ? load(each.data + at, lanes) : splat(*each.data);
      };
      store(y + at, fma((load(x + at, lanes) - mean) * factor, values(scale), values(shift)),
            lanes);
    });
  }
}

}  // namespace

constexpr NormalizationKernels normalization_kernels = {
    .moments = moments,
    .normalize = normalize,
};

}  // namespace primserve::PS_ISA
