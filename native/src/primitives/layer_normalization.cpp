#include "primitives/normalization.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_layer_normalization_desc_t;

Normalization view(const Request& request) {
  const Op& op = request.op<Op>();
  return {op.prop_kind, op.data_desc,          op.stat_desc, op.data_desc.ndims - 1,
          false,        op.layer_norm_epsilon, op.flags};
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  if (!settle(op.data_desc, row_major(op.data_desc.ndims)) || !all_f32({&op.data_desc})) return {};
  if (!settle(op.stat_desc, row_major(op.stat_desc.ndims))) return {};
  const Normalization n = view(request);
  if (n.channels() == 0) return {};
  return [n, &kernels, threads = request.threads](const Args& args) {
    const float* src = args.get(PS_ARG_SRC);
    float *dst = args.get(PS_ARG_DST), *means = args.get(PS_ARG_MEAN),
          *variances = args.get(PS_ARG_VARIANCE);
    const Operand scale = n.scale(args), shift = n.shift(args);
    const int64_t length = n.channels();
    parallel_ranges(threads, element_count(n.statistics), length, [&](Range rows, int) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const float* x = src + row * length;
        float own[2];
        float &mean = means ? means[row] : own[0], &variance = means ? variances[row] : own[1];
        if (!(n.flags & ps_use_global_stats)) {
          // The row stays in L1, so a second pass costs little and loses no digits.
          kernels.reduce(Fold::kSum, x, &mean, {length, 1, 1});
          variance = mean /= float(length);
          kernels.reduce(Fold::kSquaredDeviation, x, &variance, {length, 1, 1});
          variance /= float(length);
        }
        kernels.standardize(x, {&mean, false}, 1 / std::sqrt(variance + n.epsilon), scale, shift,
                            dst + row * length, length);
      }
    });
  };
}

Runner reference(Request& request, const Kernels&) {
  settle_row_major({&request.op<Op>().data_desc, &request.op<Op>().stat_desc});
  return std::bind_front(&Normalization::run_reference, view(request), request.threads);
}

const Listed kFamily({
    .kind = ps_layer_normalization,
    .op_query = ps_query_layer_normalization_d,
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

ps_status_t ps_layer_normalization_forward_desc_init(ps_layer_normalization_desc_t* lnrm_desc,
                                                     ps_prop_kind_t prop_kind,
                                                     const ps_memory_desc_t* data_desc,
                                                     const ps_memory_desc_t* stat_desc,
                                                     float epsilon, unsigned flags) {
  using namespace primserve;
  return guard([&] {
    check(deref(data_desc), "src");
    Shape rows = shape(*data_desc);
    if (rows.size() > 1) rows.pop_back();
    const Desc statistics = stat_desc ? *stat_desc : row_major_desc(rows);
    init_op(lnrm_desc,
            {ps_layer_normalization, prop_kind, *data_desc, {}, statistics, epsilon, flags});
  });
}
