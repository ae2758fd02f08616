// Attention to keys and values that are given whole. It packs one block of them at a time, so its
// scratch memory does not grow with their number.
#include "platform/scratch.h"
#include "platform/thread_pool.h"
#include "primitives/attention/online.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

// From the first set flag to the last. Without flags, everything.
Range span_of(const uint8_t* flags, int64_t step, Range range) {
  while (flags && range.size() && !flags[range.begin * step]) ++range.begin;
  while (flags && range.size() && !flags[(range.end - 1) * step]) --range.end;
  return range;
}

// Some rows of one group of heads, in the sequence that has these queries and keys.
struct Task {
  int64_t batch, head;
  Range rows, tokens, keys;
};

// Cuts the work into tasks: by sequence, then by queries, then by group of heads.
class Attention {
 public:
  Attention(Request& request, const Kernels& kernels)
      : kernels_(kernels.attention),
        op_(request.op<ps_attention_desc_t>()),
        settings_(settings_of(op_, ps_f32)),
        live_rows_(request.attr.live_rows),
        sharing_(std::max(1, op_.dst_desc.dims[1] / std::max(1, op_.keys_desc.dims[1]))),
        group_(present(op_.relative_bias_desc) || live_rows_.dims[1] > 1 ? 1 : sharing_),
        groups_(op_.dst_desc.dims[1] / group_),
        queries_(op_.dst_desc.dims[2]),
        sequences_(present(op_.lengths_desc) ? op_.lengths_desc.dims[0] + 1 : 0),
        threads_(
            threads_for(request.threads, element_count(op_.dst_desc) / 4 * op_.keys_desc.dims[2])),
        offsets_(request.reserve_scratch<int64_t>(2 * (sequences_ + 1))),
        // Even without keys, a vector that runs past the last value must stay inside the page.
        page_floats_(kPageTokens * (std::max<int64_t>(settings_.format.key_size, 1) +
                                    settings_.format.value_size)),
        pages_(request, threads_, kBlockPages * page_floats_) {
    const int64_t tiles = ceil_div(queries_ * group_, kTileQueries);
    const int64_t parts =
        few_parts(threads_, op_.dst_desc.dims[0] * groups_, 1, std::max<int64_t>(tiles, 1));
    task_rows_ = std::clamp<int64_t>(ceil_div(tiles, parts) * kTileQueries, 1, kMaxTaskRows);
  }

  void operator()(const Args& args) const { sequences_ ? run_packed(args) : run_batched(args); }

 private:
  int64_t parts_of(int64_t tokens) const { return ceil_div(tokens * group_, task_rows_); }

  Range part_of(int64_t tokens, int64_t index) const {
    return whole_tiles(tokens * group_, parts_of(tokens), index);
  }

  void run_batched(const Args& args) const {
    const int64_t parts = parts_of(queries_);
    parallel_for(threads_, op_.dst_desc.dims[0] * groups_ * parts, [&](int64_t task, int thread) {
      const int64_t group = task / parts;
      attend(args, thread,
             {group / groups_,
              group % groups_ * group_,
              part_of(queries_, task % parts),
              {0, queries_},
              {0, op_.keys_desc.dims[2]}});
    });
  }

  void run_packed(const Args& args) const {
    int64_t *starts = args.scratch<int64_t>(offsets_), *first_parts = starts + sequences_ + 1;
    sequence_offsets(op_, args, starts);
    first_parts[0] = 0;
    for (int64_t i = 0; i < sequences_; ++i)
      first_parts[i + 1] = first_parts[i] + parts_of(starts[i + 1] - starts[i]);
    parallel_for(threads_, first_parts[sequences_] * groups_, [&](int64_t task, int thread) {
      const int64_t part = task / groups_;
      const int64_t i =
          std::upper_bound(first_parts, first_parts + sequences_, part) - first_parts - 1;
      const Range tokens = {starts[i], starts[i + 1]};
      attend(args, thread,
             {0, task % groups_ * group_, part_of(tokens.size(), part - first_parts[i]), tokens,
              tokens});
    });
  }

  template <class T = float>
  Heads<T> heads(const Args& args, int role, const Desc& desc, const Task& task) const {
    return Heads<T>::of(args, role, desc, task.batch).from(task.head, task.tokens.begin);
  }

  // The task's rows, less those at either end that nobody wants.
  Range wanted_rows(const Args& args, const Task& task) const {
    const auto flags = heads<uint8_t>(args, PS_ARG_LIVE_ROWS, live_rows_, task);
    if (!flags.data) return task.rows;
    const Range tokens = span_of(flags.data, flags.row_stride,
                                 {task.rows.begin / group_, ceil_div(task.rows.end, group_)});
    return {std::max(task.rows.begin, tokens.begin * group_),
            std::min(task.rows.end, tokens.end * group_)};
  }

  // Packs `keys` into their places in the block that begins at key `first`.
  KeyBlock pack(const Args& args, const Task& task, int64_t first, Range keys, const uint8_t* flags,
                float* pages) const {
    const auto all_keys = Heads<>::of(args, PS_ARG_KEYS, op_.keys_desc, task.batch);
    const auto values = Heads<>::of(args, PS_ARG_VALUES, op_.values_desc, task.batch);
    const int64_t size = settings_.format.value_size, head = task.head / sharing_;
    KeyBlock block = {};
    block.live = flags ? flags + first : nullptr;
    for (int64_t key = keys.begin, end; key < keys.end; key = end) {
      const int64_t index = (key - first) / kPageTokens, start = first + index * kPageTokens;
      float* const page = pages + index * page_floats_;
      block.pages[index] = page;
      end = std::min(start + kPageTokens, keys.end);
      kernels_->write_page(settings_.format, tokens_of(all_keys, values, head, {key, end}), page,
                           int(key - start));
      // A weight of 0 times NaN is NaN, so the values of keys that are left out become zeros.
      for (; flags && key < end; ++key) {
        if (!flags[key]) std::fill_n(page + (key - start) * size, size, 0.f);
      }
    }
    return block;
  }

  // The bias is the same along each diagonal, so one value for each serves a whole block. The
  // distances are those from the first token and the last to the block's first key.
  Heads<> relative_biases(const Args& args, const Task& task, int64_t nearest, int64_t farthest,
                          int64_t keys, float* diagonals) const {
    const float* table = heads(args, PS_ARG_BIAS, op_.relative_bias_desc, task).data;
    for (int64_t distance = nearest; distance < farthest + keys; ++distance)
      diagonals[distance - nearest] = table[relative_index(op_, distance)];
    return {diagonals + (farthest - nearest), 0, -1};
  }

  void attend(const Args& args, int thread, const Task& task) const {
    const uint8_t* flags =
        Heads<uint8_t>::of(args, PS_ARG_LIVE_KEYS, op_.live_keys_desc, task.batch).data;
    const Queries queries = {.queries = heads(args, PS_ARG_QUERIES, op_.queries_desc, task),
                             .dst = heads(args, PS_ARG_DST, op_.dst_desc, task),
                             .group = group_,
                             .rows = wanted_rows(args, task),
                             .first_position = task.keys.end - task.tokens.size(),
                             .keys = span_of(flags, 1, task.keys)};
    if (queries.rows.size() <= 0) return;
    const Range live = queries.keys;
    if (flags && !std::count(flags + live.begin, flags + live.end, 0)) flags = nullptr;
    const Heads<> mask = heads(args, PS_ARG_MASK, op_.mask_desc, task);
    OnlineAttention online(*kernels_, op_, settings_, queries);
    const Range tokens = online.tokens(), seen = online.visible(tokens);
    float diagonals[kMaxTaskRows + kBlockKeys];
    // Blocks count from the first live key, so padding does not move a key to another lane.
    for (int64_t first = seen.begin - (seen.begin - live.begin) % kBlockKeys;
         seen.size() && first < seen.end; first += kBlockKeys) {
      const Range keys = {std::max(first, seen.begin), std::min(first + kBlockKeys, seen.end)};
      Heads<> biases = mask.from(0, tokens.begin);
      if (biases.data) biases.data += first;
      if (present(op_.relative_bias_desc)) {
        const int64_t distance = first - queries.first_position;
        biases = relative_biases(args, task, distance - (tokens.end - 1), distance - tokens.begin,
                                 keys.end - first, diagonals);
      }
      online.add_block(pack(args, task, first, keys, flags, pages_.of(args, thread)), first,
                       biases);
    }
    // A query that sees no key gives zeros.
    for (int64_t row = queries.rows.begin; row < queries.rows.end; ++row) {
      if (online.sums()[row - queries.rows.begin] != 0) continue;
      const int64_t token = row / group_;
      if (!span_of(flags, 1, online.visible({token, token + 1})).size())
        std::fill_n(queries.dst.at(row % group_, token), settings_.format.value_size, 0.f);
    }
  }

  const AttentionKernels* kernels_;
  ps_attention_desc_t op_;
  AttentionSettings settings_;
  Desc live_rows_;
  int64_t sharing_;  // the heads that share their keys
  int64_t group_;    // the heads in a task: all of those, unless they differ in other ways
  int64_t groups_, queries_;
  int64_t sequences_;  // 0 unless they are packed
  int threads_;
  int64_t offsets_, page_floats_;
  PerThread<> pages_;
  int64_t task_rows_;
};

}  // namespace

Runner plan_attention(Request& request, const Kernels& kernels) {
  const auto& op = request.op<ps_attention_desc_t>();
  for (const Desc* desc : {&op.queries_desc, &op.keys_desc, &op.values_desc, &op.mask_desc,
                           &op.relative_bias_desc, &op.dst_desc}) {
    if (present(*desc) && (desc->data_type != ps_f32 || !is_contiguous(*desc, 3))) return {};
  }
  if (!is_contiguous(op.live_keys_desc, 3) || !is_plain(request.attr.live_rows)) return {};
  if (present(op.mask_desc) && op.mask_desc.dims[3] != op.keys_desc.dims[2]) return {};
  if (present(op.kv_cache_desc)) return plan_paged_attention(request, kernels);
  return Attention(request, kernels);
}

}  // namespace primserve
