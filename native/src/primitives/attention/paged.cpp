// Attention to a KV cache, whose pages the kernels read in place.
#include <atomic>

#include "platform/thread_pool.h"
#include "primitives/attention/online.h"

namespace primserve {
namespace {

// A prompt's tasks pack nothing, so they can be small enough to even out a causal mask. This many
// rows share each block that is brought into L2.
constexpr int64_t kPromptTaskRows = 16 * kTileQueries;

// How many halves of pages the prefetches run ahead: 16 KB for heads of 64 values in f16, which
// covers the latency of memory. Without them, decoding takes twice as long.
constexpr int kPagesAhead = 4;

// How one sequence's work is cut. The rows of a prompt are shared out, once its pages are written.
// A single token has few rows and may have many keys, so its blocks are shared out instead, and the
// task that has the last one writes the token.
struct SequenceCut {
  PagedSequence sequence;
  bool is_single;
  int64_t parts;                    // for each head of the keys
  int64_t first_task, first_write;  // over all sequences, for one head
};

// The units of this size that the range touches.
Range units_of(Range range, int64_t size) {
  return {range.begin / size, range.size() ? ceil_div(range.end, size) : range.begin / size};
}

class PagedAttention {
 public:
  PagedAttention(Request& request, const Kernels& kernels)
      : kernels_(kernels.attention),
        op_(request.op<ps_attention_desc_t>()),
        settings_(settings_of(op_, op_.kv_cache_desc.data_type)),
        threads_(request.threads),
        sequences_(op_.lengths_desc.dims[0]),
        groups_(op_.keys_desc.dims[1]),
        group_(op_.queries_desc.dims[1] / groups_),
        size_(op_.keys_desc.dims[3]),
        page_bytes_(stride(op_.kv_cache_desc, 0) * size_of(settings_.format.type)),
        head_bytes_(stride(op_.kv_cache_desc, 1) * size_of(settings_.format.type)),
        keys_offset_(kPageTokens * size_ * size_of(settings_.format.type)),
        // Whole cache lines, since different threads write neighbouring states.
        state_floats_(round_up(group_ * (size_ + 2), kAlignment / int64_t{sizeof(float)})),
        most_blocks_(ceil_div(op_.page_tables_desc.dims[1], kBlockPages)),
        cuts_(request.reserve_scratch<SequenceCut>(sequences_ + 1)),
        blocks_left_(request.reserve_scratch<int64_t>(sequences_ * groups_)),
        states_(request.reserve_scratch(
            threads_ > 1 ? sequences_ * groups_ * most_blocks_ * state_floats_ : 0)) {}

  void operator()(const Args& args) const {
    SequenceCut* const cuts = args.scratch<SequenceCut>(cuts_);
    double scores = 0;  // of one query head
    int64_t index = 0;
    for_each_paged_sequence(op_, args, [&](const PagedSequence& sequence) {
      cuts[index++].sequence = sequence;
      scores += double(sequence.tokens.size() * sequence.keys.size());
    });
    const int threads = threads_for_macs(threads_, scores * double(2 * size_ * groups_ * group_));
    cut(args, threads, scores);
    const SequenceCut& all = cuts[sequences_];
    const auto find = [&](int64_t SequenceCut::* first, int64_t number) {
      return std::ranges::upper_bound(cuts, &all, number / groups_, {}, first) - 1;
    };
    parallel_ranges(
        threads, all.first_write * groups_, 2 * kPageTokens * size_, [&](Range part, int) {
          for (int64_t write = part.begin; write < part.end; ++write) {
            const SequenceCut& cut = *find(&SequenceCut::first_write, write);
            write_page(args, cut.sequence, write % groups_, write / groups_ - cut.first_write);
          }
        });
    parallel_for(threads, all.first_task * groups_, [&](int64_t task, int) {
      const SequenceCut* cut = find(&SequenceCut::first_task, task);
      const int64_t own = task - cut->first_task * groups_;
      const int64_t head = own / cut->parts, part = own % cut->parts;
      if (cut->is_single && part + 1 == cut->parts) write_page(args, cut->sequence, head, 0);
      if (cut->is_single && cut->parts > 1)
        return attend_to_block(args, *cut, cut - cuts, head, part);
      attend(args, *cut, head, part);
    });
  }

 private:
  void cut(const Args& args, int threads, double scores) const {
    SequenceCut* const cuts = args.scratch<SequenceCut>(cuts_);
    const int64_t even_rows = element_count(op_.dst_desc, 0, 3) / (threads * kTasksPerThread);
    const int64_t task_rows = std::min(kPromptTaskRows, round_up(even_rows + 1, kTileQueries));
    // A head with no more keys than this is a small enough task as it is.
    const double few_keys = scores * double(groups_) / (threads * kTasksPerThread);
    cuts[0].first_task = cuts[0].first_write = 0;
    for (int64_t i = 0; i < sequences_; ++i) {
      SequenceCut& cut = cuts[i];
      const PagedSequence& sequence = cut.sequence;
      cut.is_single = sequence.tokens.size() == 1 && group_ <= kMaxTaskRows;
      const bool is_split = threads > 1 && double(sequence.keys.size()) > few_keys;
      cut.parts = !cut.is_single ? ceil_div(sequence.tokens.size() * group_, task_rows)
                  : is_split     ? units_of(sequence.keys, kBlockKeys).size()
                                 : 1;
      const int64_t pages = units_of(sequence.written(), kPageTokens).size();
      cuts[i + 1].first_task = cut.first_task + cut.parts;
      cuts[i + 1].first_write = cut.first_write + (cut.is_single ? 0 : pages);
      std::fill_n(args.scratch<int64_t>(blocks_left_) + i * groups_, groups_, cut.parts);
    }
  }

  std::byte* page(std::byte* cache, const PagedSequence& sequence, int64_t head,
                  int64_t index) const {
    return cache + sequence.pages[index] * page_bytes_ + head * head_bytes_;
  }

  // Writes the new tokens that belong on one of the pages that get any.
  void write_page(const Args& args, const PagedSequence& sequence, int64_t head,
                  int64_t nth) const {
    const int64_t index = sequence.past / kPageTokens + nth, start = index * kPageTokens;
    const Range places = {std::max(start, sequence.past),
                          std::min(start + kPageTokens, sequence.keys.end)};
    const int64_t shift = sequence.tokens.begin - sequence.past;
    const Tokens tokens = tokens_of(Heads<>::of(args, PS_ARG_KEYS, op_.keys_desc),
                                    Heads<>::of(args, PS_ARG_VALUES, op_.values_desc), head,
                                    {places.begin + shift, places.end + shift});
    kernels_->write_page(settings_.format, tokens,
                         page(args.get<std::byte>(PS_ARG_KV_CACHE), sequence, head, index),
                         int(places.begin - start));
  }

  // The pages of a block that the sequence uses.
  static Range pages_of(const PagedSequence& sequence, int64_t block) {
    const Range used = units_of(sequence.keys, kPageTokens);
    return {std::max(used.begin, block * kBlockPages),
            std::min(used.end, (block + 1) * kBlockPages)};
  }

  void add_block(const Args& args, const PagedSequence& sequence, int64_t head, int64_t index,
                 OnlineAttention& online, bool finishes) const {
    std::byte* const cache = args.get<std::byte>(PS_ARG_KV_CACHE);
    const Range pages = pages_of(sequence, index);
    const int64_t first = pages.begin % kBlockPages, count = pages.size();
    // The halves of pages in the order in which they are read: keys, values, and the next keys.
    const void* reads[2 * kBlockPages + kPagesAhead];
    const void** const ahead = reads + std::min<int64_t>(kPagesAhead, count);
    KeyBlock block = {
        .pages = {}, .ahead_of_keys = ahead, .ahead_of_values = ahead + count, .live = nullptr};
    for (int64_t i = 0; i < count; ++i) {
      const std::byte* own = page(cache, sequence, head, pages.begin + i);
      reads[first + i] = own + keys_offset_;
      reads[first + count + i] = block.pages[first + i] = own;
    }
    // A thread takes neighbouring tasks, so after a head's last block comes the next head's first.
    const bool is_last = (index + 1) * kBlockKeys >= sequence.keys.end;
    const Range next = pages_of(sequence, is_last ? sequence.keys.begin / kBlockKeys : index + 1);
    const int64_t next_head = std::min(head + is_last, groups_ - 1);
    for (int64_t i = 0; i < kBlockPages; ++i) {
      const std::byte* own =
          page(cache, sequence, next_head, std::min(next.begin + i, next.end - 1));
      if (i < kPagesAhead) reads[first + 2 * count + i] = own + keys_offset_;
      // Pages lie far apart, so their addresses take a while to translate.
      __builtin_prefetch(own, 0, 1);
      __builtin_prefetch(own + keys_offset_, 0, 1);
    }
    online.add_block(block, index * kBlockKeys, {}, finishes);
  }

  Queries queries_of(const Args& args, const PagedSequence& sequence, int64_t head,
                     Range rows) const {
    const auto heads = [&](int role, const Desc& desc) {
      return Heads<>::of(args, role, desc).from(head * group_, sequence.tokens.begin);
    };
    return {.queries = heads(PS_ARG_QUERIES, op_.queries_desc),
            .dst = heads(PS_ARG_DST, op_.dst_desc),
            .group = group_,
            .rows = rows,
            .first_position = sequence.past,
            .keys = sequence.keys};
  }

  void attend(const Args& args, const SequenceCut& cut, int64_t head, int64_t part) const {
    const Range rows = whole_tiles(cut.sequence.tokens.size() * group_, cut.parts, part);
    OnlineAttention online(*kernels_, op_, settings_, queries_of(args, cut.sequence, head, rows));
    const Range blocks = units_of(online.visible(online.tokens()), kBlockKeys);
    for (int64_t block = blocks.begin; block < blocks.end; ++block)
      add_block(args, cut.sequence, head, block, online, true);
  }

  // Leaves the state of one block in scratch memory. The task that ends last merges them in order.
  void attend_to_block(const Args& args, const SequenceCut& cut, int64_t number, int64_t head,
                       int64_t part) const {
    const int64_t slot = number * groups_ + head;
    const int64_t block = cut.sequence.keys.begin / kBlockKeys + part;
    float* const values = args.scratch(states_) + slot * most_blocks_ * state_floats_;
    float *const peaks = values + group_ * size_, *const sums = peaks + group_;
    Queries queries = queries_of(args, cut.sequence, head, {0, group_});
    const Heads<> dst = std::exchange(queries.dst, {values + part * state_floats_, size_, 0});
    queries.keys.begin = std::max(queries.keys.begin, block * kBlockKeys);
    OnlineAttention online(*kernels_, op_, settings_, queries);
    add_block(args, cut.sequence, head, block, online, false);
    std::copy_n(online.peaks(), group_, peaks + part * state_floats_);
    std::copy_n(online.sums(), group_, sums + part * state_floats_);
    if (--std::atomic_ref(args.scratch<int64_t>(blocks_left_)[slot]) > 0) return;
    for (int64_t row = 0; row < group_; ++row) {
      kernels_->merge_blocks(
          settings_, {peaks + row, sums + row, values + row * size_, state_floats_, cut.parts},
          dst.at(row, 0));
    }
  }

  const AttentionKernels* kernels_;
  ps_attention_desc_t op_;
  AttentionSettings settings_;
  int threads_;
  int64_t sequences_, groups_, group_, size_;
  int64_t page_bytes_, head_bytes_, keys_offset_;
  int64_t state_floats_, most_blocks_;
  int64_t cuts_, blocks_left_, states_;  // in scratch memory
};

}  // namespace

Runner plan_paged_attention(Request& request, const Kernels& kernels) {
  return PagedAttention(request, kernels);
}

}  // namespace primserve
