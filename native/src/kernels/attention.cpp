// The online softmax, which sees a row of scores one block of keys at a time.
#include "kernels/attention.h"

#include "kernels/entries.h"
#include "kernels/math.h"

namespace primserve::PS_ISA {

// Each pass covers all rows, so that the reductions of one row overlap with the work of the next.
void online_softmax(RowBlock scores, float* peaks, float* sums, float* factors) {
  // This maximum may drop a NaN, which reaches the sum all the same.
  const auto larger = [](Vec a, Vec b) { return max(b, a); };
  for (int row = 0; row < scores.count; ++row) {
    const float* x = scores.data + row * scores.stride;
    Vec peak = splat(peaks[row]);
    for_each_vector(scores.cols, [&](int64_t at, int lanes) {
      peak = larger(peak, keep_first(lanes, load(x + at, lanes), -kInfinity));
    });
    const float raised = across_lanes(peak, larger)[0];
    factors[row] = raised == peaks[row] ? 1 : bounded_exp(splat(peaks[row] - raised))[0];
    peaks[row] = raised;
  }
  for (int row = 0; row < scores.count; ++row) {
    float* x = scores.data + row * scores.stride;
    const Vec peak = splat(peaks[row]);
    Vec sum = {};
    for_each_vector(scores.cols, [&](int64_t at, int lanes) {
      const Vec weight = keep_first(lanes, bounded_exp(load(x + at, lanes) - peak), 0);
      store(x + at, weight, lanes);
      sum += weight;
    });
    sums[row] = sums[row] * factors[row] + across_lanes(sum, [](Vec a, Vec b) { return a + b; })[0];
  }
}

void scale_rows(RowBlock rows, const float* factors) {
  for (int row = 0; row < rows.count; ++row) {
    if (factors[row] == 1) continue;
    float* x = rows.data + row * rows.stride;
    const Vec factor = splat(factors[row]);
    for_each_vector(rows.cols, [=](int64_t at, int lanes) {
      store(x + at, load(x + at, lanes) * factor, lanes);
    });
  }
}

constexpr AttentionKernels attention_kernels = {
    .online_softmax = online_softmax,
    .scale_rows = scale_rows,
};

}  // namespace primserve::PS_ISA
