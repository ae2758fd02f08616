#include <optional>

#include "kernels/elementwise.h"
#include "kernels/normalization.h"
#include "kernels/reduce.h"
#include "platform/scratch.h"
#include "primitives/normalization/columns.h"
#include "primitives/normalization/normalization.h"
#include "tensor/unbroadcast.h"

namespace primserve {
namespace {

using Op = ps_layer_normalization_desc_t;

Normalization view(const Request& request) {
  const Op& op = request.op<Op>();
  return {op.prop_kind,           op.data_desc, op.diff_data_desc,     op.stat_desc,
          op.data_desc.ndims - 1, false,        op.layer_norm_epsilon, op.flags};
}

class LayerNormForward {
 public:
  LayerNormForward(const Kernels& kernels, const Normalization& n, int threads)
      : kernels_(&kernels),
        threads_(threads),
        n_(n),
        rows_(element_count(n.statistics)),
        length_(n.channels()),
        batch_(std::clamp<int64_t>(kBatchValues / length_, 1, kMaxBatch)) {}

  void operator()(const Args& args) const {
    const float* src = args.get(PS_ARG_SRC);
    float *dst = args.get(PS_ARG_DST), *means = args.get(PS_ARG_MEAN),
          *variances = args.get(PS_ARG_VARIANCE);
    const Operand scale = n_.scale(args), shift = n_.shift(args);
    parallel_ranges(threads_, rows_, length_, [&](Range rows, int) {
      float own[2][kMaxBatch];
      for (int64_t row = rows.begin; row < rows.end; row += batch_) {
        normalize({src + row * length_, std::min(batch_, rows.end - row), length_},
                  means ? means + row : own[0], means ? variances + row : own[1], scale, shift,
                  dst + row * length_);
      }
    });
  }

 private:
  // A batch of rows takes 8 KB of L1. Sixteen short rows hide the latency of their sums.
  static constexpr int64_t kBatchValues = 2048, kMaxBatch = 16;

  void normalize(NormRows src, float* means, float* variances, Operand scale, Operand shift,
                 float* dst) const {
    const bool is_given = n_.flags & ps_use_global_stats, centres = !(n_.flags & ps_rms_norm);
    if (!is_given) kernels_->normalization->moments(src, centres, means, variances);
    for (int64_t first = 0, row = 0; first < src.count; first = ++row) {
      while (row < src.count &&
             (is_given || !needs_double(means[row], variances[row] + n_.epsilon)))
        ++row;
      kernels_->normalization->normalize({src.data + first * length_, row - first, length_},
                                         means + first, variances + first, n_.epsilon, scale, shift,
                                         dst + first * length_);
      if (row == src.count) return;
      const float* x = src.data + row * length_;
      float* y = dst + row * length_;
      const Moments exact(x, length_, 1, 0, centres);
      const double factor = 1 / std::sqrt(exact.variance + n_.epsilon);
      means[row] = float(exact.mean), variances[row] = float(exact.variance);
      std::transform(x, x + length_, y,
                     [&](double value) { return (value - exact.mean) * factor; });
      kernels_->elementwise->standardize(y, kZeros, 1, scale, shift, y, length_);
    }
  }

  const Kernels* kernels_;
  int threads_;
  Normalization n_;
  int64_t rows_, length_, batch_;
};

class LayerNormBackward {
 public:
  LayerNormBackward(Request& request, const Kernels& kernels, const Normalization& n)
      : kernels_(&kernels),
        threads_(request.threads),
        n_(n),
        length_(n.channels()),
        scaled_(request, length_),
        spare_(request, length_) {
    if (n.has_weight_gradients()) sums_.emplace(request, kernels, n.data, n.channel_desc(), 2);
  }

  // The sums come first, since diff_src may overwrite diff_dst.
  void operator()(const Args& args) const {
    const Saved saved{args.get(PS_ARG_SRC), args.get(PS_ARG_MEAN), args.get(PS_ARG_VARIANCE)};
    const float* dy = args.get(PS_ARG_DIFF_DST);
    if (sums_) sum_columns(args, saved, dy);
    float* dx = args.get(PS_ARG_DIFF_SRC);
    const Operand scale = n_.scale(args);
    const bool given = n_.flags & ps_use_global_stats;
    parallel_ranges(threads_, element_count(n_.statistics), length_, [&](Range rows, int thread) {
      float *scaled = scaled_.of(args, thread), *spare = spare_.of(args, thread);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t at = row * length_;
        // Each term has the row's factor from the start.
        kernels_->elementwise->standardize(dy + at, kZeros, factor(saved, row), scale, kZeros,
                                           given ? dx + at : scaled, length_);
        if (given) continue;
        times_standard(saved, at, length_, scaled, spare);
        const float slope = -average(spare), offset = -average(scaled);
        kernels_->elementwise->standardize(saved.src + at, {saved.means + row, false},
                                           factor(saved, row), {&slope, false}, {&offset, false},
                                           spare, length_);
        kernels_->elementwise->binary(ps_binary_add, {scaled, true}, {spare, true}, dx + at,
                                      length_);
      }
    });
  }

 private:
  struct Saved {
    const float *src, *means, *variances;
  };

  float factor(const Saved& saved, int64_t row) const {
    return 1 / std::sqrt(saved.variances[row] + n_.epsilon);
  }

  float average(const float* row) const {
    float sum;
    kernels_->reduce->reduce(Fold::kSum, row, &sum, {length_, 1, 1});
    return sum / float(length_);
  }

  // Multiplies a piece by the standardised src. With one channel, a piece spans many rows.
  void times_standard(const Saved& saved, int64_t at, int64_t count, const float* piece,
                      float* dst) const {
    for (int64_t i = 0; i < count; i += length_) {
      const int64_t row = (at + i) / length_;
      kernels_->elementwise->standardize(saved.src + at + i, {saved.means + row, false},
                                         factor(saved, row), {piece + i, true}, kZeros, dst + i,
                                         std::min(count, length_));
    }
  }

  void sum_columns(const Args& args, const Saved& saved, const float* dy) const {
    const auto terms = [&](int64_t at, int64_t, int64_t count, Unbroadcast::Buffers& spare) {
      times_standard(saved, at, count, dy + at, spare[0]);
      return Unbroadcast::Terms{spare[0], dy + at};
    };
    float *diff_scale = n_.diff_scale(args), *diff_shift = n_.diff_shift(args),
          *unwanted = spare_.of(args, 0);
    sums_->run(args, {diff_scale ? diff_scale : unwanted, diff_shift ? diff_shift : unwanted},
               terms);
  }

  const Kernels* kernels_;
  int threads_;
  Normalization n_;
  int64_t length_;
  PerThread<> scaled_, spare_;
  std::optional<Unbroadcast> sums_;
};

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  if (!resolve_layout(op.data_desc, row_major(op.data_desc.ndims)))
    return plan_column_norm(request, kernels, view(request));
  if (!resolve_layer(op.data_desc, op.diff_data_desc)) return {};
  if (!resolve_layout(op.stat_desc, row_major(op.stat_desc.ndims))) return {};
  const Normalization n = view(request);
  if (n.channels() == 0) return {};
  if (goes_backward(n.prop_kind))
    return element_count(n.data) ? LayerNormBackward(request, kernels, n) : Runner();
  return LayerNormForward(kernels, n, request.threads);
}

Runner reference(Request& request, const Kernels&) {
  resolve_layer(request.op<Op>().data_desc, request.op<Op>().diff_data_desc);
  resolve_row_major({&request.op<Op>().stat_desc});
  return std::bind_front(&Normalization::run_reference, view(request), request.threads);
}

const Registration kFamily({
    .kind = ps_layer_normalization,
    .op_query = ps_query_layer_normalization_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::data_desc, &Op::diff_data_desc, &Op::stat_desc>,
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
