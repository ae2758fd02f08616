#include "primitives/attention/attention.h"
#include "primitives/reference.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

using Op = ps_attention_desc_t;

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_QUERIES, op.queries_desc},         {PS_ARG_KEYS, op.keys_desc},
          {PS_ARG_VALUES, op.values_desc},           {PS_ARG_MASK, op.mask_desc},
          {PS_ARG_LIVE_KEYS, op.live_keys_desc},     {PS_ARG_LENGTHS, op.lengths_desc},
          {PS_ARG_BIAS, op.relative_bias_desc},      {PS_ARG_PAST_LENGTHS, op.past_lengths_desc},
          {PS_ARG_PAGE_TABLES, op.page_tables_desc}, {PS_ARG_DST, op.dst_desc, true},
          {PS_ARG_KV_CACHE, op.kv_cache_desc, true}};
}

void check_paged(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &lengths = op.lengths_desc, &past = op.past_lengths_desc;
  const Desc &tables = op.page_tables_desc, &cache = op.kv_cache_desc, &keys = op.keys_desc;
  require(present(lengths) && present(past) && present(tables) && present(cache),
          "paged attention takes lengths, past lengths, page tables and a KV cache");
  require(op.window_right == 0 && !present(op.mask_desc) && !present(op.live_keys_desc) &&
              !present(op.relative_bias_desc) && !present(request.attr.live_rows),
          "paged attention is causal, and takes no mask, bias or flags");
  require(past.data_type == ps_s32 && shape(past) == shape(lengths), "past lengths ", past,
          " do not suit lengths ", lengths);
  require(tables.data_type == ps_s32 && tables.ndims == 2 && tables.dims[0] == lengths.dims[0] &&
              tables.format != ps_any && is_contiguous(tables, 1),
          "expected a row of s32 pages for each of the lengths ", lengths, ", got ", tables);
  const int64_t size = keys.dims[3];
  require(op.queries_desc.dims[1] && op.values_desc.dims[3] == size &&
              (cache.data_type == ps_f32 || cache.data_type == ps_f16) &&
              shape(cache) == Shape{cache.dims[0], keys.dims[1], 2, PS_PAGE_TOKENS, size},
          "the KV cache ", cache, " does not suit keys ", keys, " and values ", op.values_desc);
  require(cache.format != ps_any && is_contiguous(cache, 4) &&
              (!element_count(cache) ||
               (stride(cache, 3) == size && stride(cache, 2) == PS_PAGE_TOKENS * size)),
          "the KV cache ", cache, " is not dense in its last three axes");
}

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check_algorithm(ps_attention, op.softmax_kind);
  for (const auto& [role, desc, is_output] : arguments(request)) {
    if (!present(desc) && role > PS_ARG_DST) continue;
    check(desc, "a tensor of attention");
    if (role >= PS_ARG_LENGTHS) continue;
    require(desc.ndims == 4, "attention needs four dimensions, got ", desc);
    if (is_narrow_float(desc.data_type))
      fail(ps_unimplemented, "attention does not take ", ps_dt2str(desc.data_type));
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
  if (present(op.past_lengths_desc) || present(op.page_tables_desc) || present(op.kv_cache_desc))
    check_paged(request);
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
                     &op.live_keys_desc, &op.lengths_desc, &op.past_lengths_desc,
                     &op.relative_bias_desc, &op.dst_desc});
  return op;
}

Runner vectorised(Request& request, const Kernels& kernels) {
  resolved_op(request);
  return plan_attention(request, kernels);
}

Runner reference(Request& request, const Kernels&) {
  return attention_reference(resolved_op(request));
}

const Registration kFamily({
    .kind = ps_attention,
    .op_query = ps_query_attention_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::queries_desc, &Op::keys_desc, &Op::values_desc, &Op::mask_desc,
                         &Op::live_keys_desc, &Op::relative_bias_desc, &Op::dst_desc>,
    .algorithms = {ps_softmax_accurate, ps_softmax_nan_as_zero},
    .data_types = {ps_f32, ps_f16},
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

void for_each_paged_sequence(const Op& op, const Args& args,
                             FunctionRef<void(const PagedSequence&)> visit) {
  const Tensor lengths(args, PS_ARG_LENGTHS, op.lengths_desc);
  const Tensor pasts(args, PS_ARG_PAST_LENGTHS, op.past_lengths_desc);
  const Desc& tables = op.page_tables_desc;
  const int64_t room = int64_t{tables.dims[1]} * PS_PAGE_TOKENS, pages = op.kv_cache_desc.dims[0];
  int64_t start = 0;
  for (int64_t i = 0; i < tables.dims[0]; ++i) {
    const int64_t length = lengths.at<int64_t>({i}), past = pasts.at<int64_t>({i});
    require(length >= 0 && past >= 0, "sequence ", i, " has a length of ", length,
            " and a past length of ", past);
    require(past + length <= room, "sequence ", i, " has ", past + length,
            " tokens, but its page table has room for ", room);
    const Range keys = length ? window_of(op, {past, past + length}, {0, past + length}) : Range{};
    const int32_t* table = args.get<int32_t>(PS_ARG_PAGE_TABLES) + offset_of(tables, {i});
    for (int64_t at = keys.begin / PS_PAGE_TOKENS; at * PS_PAGE_TOKENS < keys.end; ++at) {
      require(table[at] >= 0 && table[at] < pages, "sequence ", i, " names page ", table[at],
              ", but the KV cache has ", pages);
    }
    visit({{start, start + length}, past, keys, table});
    start += length;
  }
  require(start == op.queries_desc.dims[2], "the lengths add up to ", start, ", but there are ",
          op.queries_desc.dims[2], " tokens");
}

}  // namespace primserve
