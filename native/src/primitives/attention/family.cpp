#include <map>

#include "primitives/attention/attention.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_attention_desc_t;

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_QUERIES, op.queries_desc},     {PS_ARG_KEYS, op.keys_desc},
          {PS_ARG_VALUES, op.values_desc},       {PS_ARG_MASK, op.mask_desc},
          {PS_ARG_LIVE_KEYS, op.live_keys_desc}, {PS_ARG_LENGTHS, op.lengths_desc},
          {PS_ARG_BIAS, op.relative_bias_desc},  {PS_ARG_DST, op.dst_desc, true}};
}

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check_algorithm(ps_attention, op.softmax_kind);
  for (const auto& [role, desc, is_output] : arguments(request)) {
    if (!present(desc) && role > PS_ARG_VALUES && !is_output) continue;
    check(desc, "a tensor of attention");
    require(desc.ndims == 4 || role == PS_ARG_LENGTHS, "attention needs four dimensions, got ",
            desc);
  }
  const Desc &queries = op.queries_desc, &keys = op.keys_desc, &values = op.values_desc;
  const int64_t n = queries.dims[0], h = queries.dims[1], l = queries.dims[2];
  const int64_t g = keys.dims[1], s = keys.dims[2], e = values.dims[3];
  require((g ? h % g == 0 : h == 0) && shape(keys) == Shape{n, g, s, queries.dims[3]} &&
              shape(values) == Shape{n, g, s, e} && shape(op.dst_desc) == Shape{n, h, l, e},
          "queries ", queries, ", keys ", keys, " and values ", values, " do not give dst ",
          op.dst_desc);
  require(!present(op.mask_desc) || broadcasts_to(op.mask_desc, row_major_desc({n, h, l, s})),
          "mask ", op.mask_desc, " does not broadcast to the scores");
  const Desc& flags = op.live_keys_desc;
  require(!present(flags) || (flags.data_type == ps_boolean && shape(flags) == Shape{n, 1, 1, s}),
          "live keys ", flags, " do not suit keys ", keys);
  require(op.window_left >= -1 && op.window_right >= -1, "a window's sides must be -1 or more");
  const Desc &lengths = op.lengths_desc, &bias = op.relative_bias_desc;
  require(
      !present(lengths) || (lengths.data_type == ps_s32 && lengths.ndims == 1 && n == 1 && l == s),
      "lengths ", lengths, " do not suit queries ", queries, " and keys ", keys);
  require(!present(bias) || (shape(bias) == Shape{1, h, 1, bias.dims[3]} && bias.dims[3] % 2),
          "relative bias ", bias, " does not suit queries ", queries);
  require(!present(bias) || !present(op.mask_desc),
          "attention takes a mask or a relative bias, not both");
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fsrc:", format_name(op.queries_desc), " fdst:", format_name(op.dst_desc),
              ",alg:", ps_alg_kind2str(op.softmax_kind), ",", shape_text(op.queries_desc), ":",
              shape_text(op.values_desc));
}

const Op& resolved_op(Request& request) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.queries_desc, &op.keys_desc, &op.values_desc, &op.mask_desc,
                     &op.live_keys_desc, &op.lengths_desc, &op.relative_bias_desc, &op.dst_desc});
  return op;
}

Runner vectorised(Request& request, const Kernels& kernels) {
  resolved_op(request);
  return plan_attention(request, kernels);
}

Runner reference(Request& request, const Kernels&) {
  return [op = resolved_op(request)](const Args& args) {
    const Tensor q(args, PS_ARG_QUERIES, op.queries_desc), k(args, PS_ARG_KEYS, op.keys_desc);
    const Tensor v(args, PS_ARG_VALUES, op.values_desc), mask(args, PS_ARG_MASK, op.mask_desc);
    const Tensor live(args, PS_ARG_LIVE_KEYS, op.live_keys_desc), y(args, PS_ARG_DST, op.dst_desc);
    const Tensor relative(args, PS_ARG_BIAS, op.relative_bias_desc);
    const int64_t keys = op.keys_desc.dims[2];
    std::vector<int64_t> starts = {0, std::max<int64_t>(keys, op.queries_desc.dims[2])};
    if (present(op.lengths_desc)) {
      starts.resize(op.lengths_desc.dims[0] + 2);
      sequence_offsets(op, args, starts.data());
    }
    for_each_index(1, collapsed(op.dst_desc, 3), [&](const Index& at) {
      const int64_t n = at[0], h = at[1], query = at[2];
      const int64_t g = h / (op.queries_desc.dims[1] / op.keys_desc.dims[1]);
      const int64_t own = query + keys - op.queries_desc.dims[2];
      const auto next = std::ranges::upper_bound(starts, query);
      const Range seen = window_of(op, {own, own + 1}, {next[-1], std::min(*next, keys)});
      std::map<int64_t, double> scores;
      double peak = -INFINITY, sum = 0;
      for (int64_t key = seen.begin; key < seen.end; ++key) {
        if (present(op.live_keys_desc) && !live.at({n, 0, 0, key})) continue;
        double dot = 0;
        for (int64_t d = 0; d < op.keys_desc.dims[3]; ++d)
          dot += q.at({n, h, query, d}) * k.at({n, g, key, d});
        const double bias = present(op.mask_desc) ? mask.at({n, h, query, key}) : 0;
        scores[key] = (bias <= op.mask_threshold ? 0 : op.scale * dot) + bias;
        if (present(op.relative_bias_desc))
          scores[key] += relative.at({0, h, 0, relative_index(op, key - own)});
        peak = std::max(peak, scores[key]);
      }
      for (auto& [key, score] : scores) sum += score = std::exp(score - peak);
      const bool silent = std::isnan(sum) && op.softmax_kind == ps_softmax_nan_as_zero;
      for (int64_t e = 0; e < op.dst_desc.dims[3]; ++e) {
        double result = 0;
        for (const auto& [key, score] : scores)
          result += (silent ? 0 : score / sum) * v.at({n, g, key, e});
        y.set({n, h, query, e}, result);
      }
    });
  };
}

const Registration kFamily({
    .kind = ps_attention,
    .op_query = ps_query_attention_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::queries_desc, &Op::keys_desc, &Op::values_desc, &Op::mask_desc,
                         &Op::live_keys_desc, &Op::relative_bias_desc, &Op::dst_desc>,
    .algorithms = {ps_softmax_accurate, ps_softmax_nan_as_zero},
    .data_types = {ps_f32},
    .attributes = kLiveRows,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"gemm", vectorised, kGemm}},
    .reference = reference,
});

}  // namespace

void sequence_offsets(const Op& op, const Args& args, int64_t* offsets) {
  const Tensor lengths(args, PS_ARG_LENGTHS, op.lengths_desc);
  const int64_t count = op.lengths_desc.dims[0], rows = op.queries_desc.dims[2];
  offsets[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t length = lengths.at<int64_t>({i});
    require(length >= 0, "sequence ", i, " has a length of ", length);
    offsets[i + 1] = offsets[i] + length;
  }
  require(offsets[count] <= rows, "the lengths add up to ", offsets[count], ", but there are ",
          rows, " tokens");
  offsets[count + 1] = rows;
}

}  // namespace primserve
