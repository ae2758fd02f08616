#include "kernels/elementwise.h"
#include "kernels/reduce.h"
#include "primitives/normalization/normalization.h"
#include "tensor/axis_layout.h"
#include "tensor/unbroadcast.h"

namespace primserve {
namespace {

using Op = ps_batch_normalization_desc_t;

Normalization view(const Request& request) {
  const Op& op = request.op<Op>();
  return {op.prop_kind, op.data_desc,          op.diff_data_desc, op.mean_desc, 1,
          true,         op.batch_norm_epsilon, op.flags};
}

// The tensor is [outer][channels][inner] in memory.
struct BatchNorm {
  // Replaces each channel's result with the mean of a fold over its elements.
  void average(Fold fold, const float* src, float* results) const {
    const float count = float(outer * inner);
    if (inner == 1) {
      AxisLayout{1, outer, channels}.for_each(threads, [&](int64_t at, int64_t, Axes axes) {
        kernels->reduce->reduce(fold, src + at, results + at, axes);
        for (int64_t col = 0; col < axes.cols; ++col) results[at + col] /= count;
      });
      return;
    }
    parallel_ranges(threads, channels, outer * inner, [&](Range part, int) {
      for (int64_t c = part.begin; c < part.end; ++c) {
        double total = 0;
        for (int64_t n = 0; n < outer; ++n) {
          float partial = results[c];
          kernels->reduce->reduce(fold, src + (n * channels + c) * inner, &partial, {inner, 1, 1});
          total += partial;
        }
        results[c] = float(total / count);
      }
    });
  }

  void operator()(const Args& args) const {
    const float* src = args.get(PS_ARG_SRC);
    float* dst = args.get(PS_ARG_DST);
    uint8_t* mask = args.get<uint8_t>(PS_ARG_WORKSPACE);
    float *factors = args.scratch(scratch), *shifts = factors + 3 * channels;
    float* means = n.has_statistics() ? args.get(PS_ARG_MEAN) : factors + channels;
    float* variances = n.has_statistics() ? args.get(PS_ARG_VARIANCE) : factors + 2 * channels;
    if (!(n.flags & ps_use_global_stats)) {
      std::fill_n(means, channels, 0.f);
      average(Fold::kSum, src, means);
      std::copy_n(means, channels, variances);
      average(Fold::kSquaredDeviation, src, variances);
    }
    const Operand scale = n.scale(args), shift = n.shift(args);
    for (int64_t c = 0; c < channels; ++c) {
      double variance = variances[c], residual = 0;
      if (!(n.flags & ps_use_global_stats) && needs_double(means[c], variances[c] + n.epsilon)) {
        const Moments exact(src + c * inner, inner, outer, channels * inner);
        means[c] = float(exact.mean), variances[c] = float(variance = exact.variance);
        residual = exact.mean - means[c];
      }
      factors[c] = float(scale.data[scale.varies * c] / std::sqrt(variance + n.epsilon));
      shifts[c] = shift.data[shift.varies * c] - (residual ? float(residual) * factors[c] : 0);
    }
    // A row holds every channel, or a stretch of just one.
    const bool across = inner == 1;
    const int64_t length = across ? channels : inner;
    parallel_ranges(threads, across ? outer : outer * channels, length, [&](Range rows, int) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t c = across ? 0 : row % channels;
        float* result = dst + row * length;
        kernels->elementwise->standardize(src + row * length, {means + c, across}, 1,
                                          {factors + c, across}, {shifts + c, across}, result,
                                          length);
        if (mask)
          std::transform(result, result + length, mask + row * length,
                         [](float y) { return y > 0; });
        if (n.flags & ps_fuse_bn_relu)
          kernels->elementwise->eltwise({ps_eltwise_relu, 0, 0, 1, {}, 0}, result, result, length);
      }
    });
  }

  const Kernels* kernels;
  int threads;
  Normalization n;
  int64_t outer, channels, inner;
  int64_t scratch;
};

// One pass sums over each channel, and a second makes dx = gain dy + slope (x - mean) + offset.
class BatchNormBackward {
 public:
  BatchNormBackward(Request& request, const Kernels& kernels, const Normalization& n)
      : kernels_(&kernels),
        threads_(request.threads),
        n_(n),
        sums_(request, kernels, n.data, n.channel_desc(), 2),
        outer_(LoopNest::over({n.data, n.channel_desc()})),
        inner_(outer_.take_innermost()),
        scratch_(request.reserve_scratch(3 * n.channels())) {}

  void operator()(const Args& args) const {
    const float *x = args.get(PS_ARG_SRC), *diff_dst = args.get(PS_ARG_DIFF_DST),
                *means = args.get(PS_ARG_MEAN), *variances = args.get(PS_ARG_VARIANCE);
    const uint8_t* mask = args.get<uint8_t>(PS_ARG_WORKSPACE);
    const auto dy = [=](int64_t at, int64_t count, float* spare) -> const float* {
      if (!mask) return diff_dst + at;
      std::transform(diff_dst + at, diff_dst + at + count, mask + at, spare,
                     [](float value, uint8_t passes) { return passes ? value : 0; });
      return spare;
    };
    const int64_t channels = n_.channels();
    const bool varies = sums_.varies(), given = n_.flags & ps_use_global_stats;
    float *gains = args.scratch(scratch_), *slopes = gains + channels, *offsets = slopes + channels;
    const auto terms = [&](int64_t at, int64_t c, int64_t count, Unbroadcast::Buffers& spare) {
      const float* gradient = dy(at, count, spare[1]);
      kernels_->elementwise->standardize(x + at, {means + c, varies}, 1, {gradient, true}, kZeros,
                                         spare[0], count);
      return Unbroadcast::Terms{spare[0], gradient};
    };
    if (!given || n_.has_weight_gradients()) sums_.run(args, {slopes, offsets}, terms);
    const Operand scale = n_.scale(args);
    float *diff_scale = n_.diff_scale(args), *diff_shift = n_.diff_shift(args);
    const float members = float(element_count(n_.data) / channels);
    for (int64_t c = 0; c < channels; ++c) {
      const float factor = 1 / std::sqrt(variances[c] + n_.epsilon);
      gains[c] = factor * scale.data[scale.varies * c];
      if (diff_scale) diff_scale[c] = slopes[c] * factor;
      if (diff_shift) diff_shift[c] = offsets[c];
      if (given) continue;
      slopes[c] *= -gains[c] * factor * factor / members;
      offsets[c] *= -gains[c] / members;
    }
    float* dx = args.get(PS_ARG_DIFF_SRC);
    outer_.for_each_chunk(threads_, inner_, kChunkInL1, 1, [&](const Offsets& at, int64_t count) {
      Unbroadcast::Buffers spare;
      const int64_t c = at[1];
      if (!given) {
        kernels_->elementwise->standardize(x + at[0], {means + c, varies}, 1, {slopes + c, varies},
                                           {offsets + c, varies}, spare[0], count);
      }
      kernels_->elementwise->standardize(dy(at[0], count, spare[1]), kZeros, 1, {gains + c, varies},
                                         given ? kZeros : Operand{spare[0], true}, dx + at[0],
                                         count);
    });
  }

 private:
  const Kernels* kernels_;
  int threads_;
  Normalization n_;
  Unbroadcast sums_;
  LoopNest outer_;
  LoopNest::Loop inner_;
  int64_t scratch_;
};

Runner vectorised(Request& request, const Kernels& kernels) {
  if (!resolve_layer(request.op<Op>().data_desc, request.op<Op>().diff_data_desc)) return {};
  const Normalization n = view(request);
  const auto layout = AxisLayout::of(n.data, 1u << 1);
  if (!layout || !is_dense(n.statistics) || element_count(n.data) == 0) return {};
  if (goes_backward(n.prop_kind)) return BatchNormBackward(request, kernels, n);
  return BatchNorm{&kernels,
                   request.threads,
                   n,
                   layout->outer,
                   layout->count,
                   layout->inner,
                   request.reserve_scratch(4 * n.channels())};
}

Runner reference(Request& request, const Kernels&) {
  resolve_layer(request.op<Op>().data_desc, request.op<Op>().diff_data_desc);
  return std::bind_front(&Normalization::run_reference, view(request), request.threads);
}

const Registration kFamily({
    .kind = ps_batch_normalization,
    .op_query = ps_query_batch_normalization_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::data_desc, &Op::diff_data_desc>,
    .data_types = {ps_f32},
    .check = [](const Request& request) { view(request).check(); },
    .arguments = [](const Request& request) { return view(request).arguments(); },
    .describe = [](const Request& request) { return view(request).describe(); },
    .implementations = {{"simd", vectorised, kReduce}},
    .reference = reference,
    .prop_kinds = {ps_forward_training, ps_forward_inference, ps_backward, ps_backward_data},
});

}  // namespace
}  // namespace primserve
