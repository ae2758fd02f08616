#include "drivers/lines.h"
#include "primitives/normalization.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_batch_normalization_desc_t;

Normalization view(const Request& request) {
  const Op& op = request.op<Op>();
  return {op.prop_kind, op.data_desc, op.mean_desc, 1, true, op.batch_norm_epsilon, op.flags};
}

// The tensor is [outer][channels][inner] in memory.
struct BatchNorm {
  // Replaces each channel's result with the mean of a fold over its elements.
  void average(Fold fold, const float* src, float* results) const {
    const float count = float(outer * inner);
    if (inner == 1) {
      LineLayout{1, outer, channels}.for_each(threads, [&](int64_t at, int64_t, Lines lines) {
        kernels->reduce(fold, src + at, results + at, lines);
        for (int64_t col = 0; col < lines.cols; ++col) results[at + col] /= count;
      });
      return;
    }
    parallel_ranges(threads, channels, outer * inner, [&](Range part, int) {
      for (int64_t c = part.begin; c < part.end; ++c) {
        double total = 0;
        for (int64_t n = 0; n < outer; ++n) {
          float partial = results[c];
          kernels->reduce(fold, src + (n * channels + c) * inner, &partial, {inner, 1, 1});
          total += partial;
        }
        results[c] = float(total / count);
      }
    });
  }

  void operator()(const Args& args) const {
    const float* src = args.get(PS_ARG_SRC);
    float* dst = args.get(PS_ARG_DST);
    float* factors = args.scratch(scratch);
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
      factors[c] = scale.data[scale.varies * c] / std::sqrt(variances[c] + n.epsilon);
    }
    // A row holds every channel, or a stretch of just one.
    const bool across = inner == 1;
    const int64_t length = across ? channels : inner;
    parallel_ranges(threads, across ? outer : outer * channels, length, [&](Range rows, int) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t c = across ? 0 : row % channels;
        float* result = dst + row * length;
        kernels->standardize(src + row * length, {means + c, across}, 1, {factors + c, across},
                             {shift.data + shift.varies * c, across && shift.varies}, result,
                             length);
        if (n.flags & ps_fuse_bn_relu)
          kernels->eltwise({ps_eltwise_relu, 0, 0, 1, {}, 0}, result, result, length);
      }
    });
  }

  const Kernels* kernels;
  int threads;
  Normalization n;
  int64_t outer, channels, inner;
  int64_t scratch;
};

Runner vectorised(Request& request, const Kernels& kernels) {
  settle_row_major({&request.op<Op>().data_desc});
  const Normalization n = view(request);
  const auto layout = LineLayout::of(n.data, 1u << 1);
  const bool has_workspace = n.flags & ps_fuse_bn_relu && n.prop_kind == ps_forward_training;
  if (!layout || has_workspace || !all_f32({&n.data}) || !is_dense(n.statistics)) return {};
  if (element_count(n.data) == 0) return {};
  return BatchNorm{&kernels,
                   request.threads,
                   n,
                   layout->outer,
                   layout->count,
                   layout->inner,
                   request.reserve_scratch(3 * n.channels())};
}

Runner reference(Request& request, const Kernels&) {
  settle_row_major({&request.op<Op>().data_desc});
  return std::bind_front(&Normalization::run_reference, view(request), request.threads);
}

const Listed kFamily({
    .kind = ps_batch_normalization,
    .op_query = ps_query_batch_normalization_d,
    .op_size = sizeof(Op),
    .algorithms = {},
    .data_types = {ps_f32},
    .attributes = 0,
    .check = [](const Request& request) { view(request).check(); },
    .arguments = [](const Request& request) { return view(request).arguments(); },
    .describe = [](const Request& request) { return view(request).describe(); },
    .implementations = {{"simd", vectorised}, {"ref", reference}},
});

}  // namespace
}  // namespace primserve

ps_status_t ps_batch_normalization_forward_desc_init(ps_batch_normalization_desc_t* bnrm_desc,
                                                     ps_prop_kind_t prop_kind,
                                                     const ps_memory_desc_t* data_desc,
                                                     float epsilon, unsigned flags) {
  using namespace primserve;
  return guard([&] {
    const int64_t channels = deref(data_desc).dims[1];
    const Desc statistics = named_desc({channels}, ps_f32, ps_x);
    init_op(bnrm_desc, {ps_batch_normalization,
                        prop_kind,
                        *data_desc,
                        {},
                        named_desc({2, channels}, ps_f32, ps_nc),
                        {},
                        statistics,
                        statistics,
                        epsilon,
                        flags});
  });
}
