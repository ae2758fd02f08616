// Attention with an online softmax. It reads heads by stride, and packs one block of keys and
// values at a time, so its scratch memory does not grow with their number.
#include "primitives/attention/attention.h"

#include <cfloat>

#include "gemm/gemm.h"
#include "kernels/attention.h"
#include "kernels/gemm.h"
#include "kernels/transpose.h"
#include "platform/scratch.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

// This sets the order of a row's sums, so it depends on nothing. With heads of 64 values, a block
// of keys and values takes 128 KB of L2, and a tile's scores take 8 KB of L1.
constexpr int64_t kBlockKeys = 256;
constexpr int64_t kScoreStride = spaced(kBlockKeys);
// Each task packs the keys anew. This many queries make that about 3% of its time.
constexpr int64_t kMaxTaskRows = 1024;

// One head of a tensor [N, H, rows, cols], any axis of which may broadcast.
template <class T = float>
struct Head {
  Head(const Args& args, int role, const Desc& desc, int64_t batch, int64_t head)
      : data(args.get<T>(role)), stride(desc.dims[2] == 1 ? 0 : primserve::stride(desc, 2)) {
    if (data) data += offset_of(desc, {batch, head});
  }
  T* row(int64_t index) const { return data + index * stride; }

  T* data;
  int64_t stride;
};

void prefetch(const Head<>& head, Range rows, int64_t cols) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t col = 0; col < cols; col += kAlignment / kFloatBytes)
      __builtin_prefetch(head.row(row) + col);
  }
}

// From the first set flag to the last. Without flags, everything.
Range span_of(const uint8_t* flags, int64_t step, Range range) {
  while (flags && range.size() && !flags[range.begin * step]) ++range.begin;
  while (flags && range.size() && !flags[(range.end - 1) * step]) --range.end;
  return range;
}

// Some queries of one head, with the keys of their sequence.
struct Task {
  int64_t batch, head;
  Range rows, keys;
};

// Runs one task. Its dst holds the unnormalised sums until the last block of keys is done.
class OnlineAttention {
 public:
  OnlineAttention(const Kernels& kernels, const ps_attention_desc_t& op, const Args& args,
                  const Task& task, float* panels)
      : kernels_(kernels),
        op_(op),
        nr_(kernels.gemm->f32.nr),
        key_size_(op.keys_desc.dims[3]),
        value_size_(op.values_desc.dims[3]),
        shift_(op.keys_desc.dims[2] - op.queries_desc.dims[2]),
        key_head_(task.head / (op.queries_desc.dims[1] / op.keys_desc.dims[1])),
        queries_(args, PS_ARG_QUERIES, op.queries_desc, task.batch, task.head),
        keys_(args, PS_ARG_KEYS, op.keys_desc, task.batch, key_head_),
        values_(args, PS_ARG_VALUES, op.values_desc, task.batch, key_head_),
        mask_(args, PS_ARG_MASK, op.mask_desc, task.batch, task.head),
        relative_bias_(args, PS_ARG_BIAS, op.relative_bias_desc, task.batch, task.head),
        dst_(args, PS_ARG_DST, op.dst_desc, task.batch, task.head),
        flags_(Head<uint8_t>(args, PS_ARG_LIVE_KEYS, op.live_keys_desc, task.batch, 0).data),
        rows_(task.rows),
        live_(span_of(flags_, 1, task.keys)),
        key_panels_(panels),
        value_panels_(panels + kBlockKeys * key_size_) {
    if (flags_ && !std::count(flags_ + live_.begin, flags_ + live_.end, 0)) flags_ = nullptr;
    epilogue_.scale = op.scale;
    epilogue_.addend_scale = 1;
  }

  void run() {
    std::fill_n(peaks_, rows_.size(), -FLT_MAX);
    std::fill_n(sums_, rows_.size(), 0.f);
    const Range seen = visible(rows_, live_);
    for (int64_t first = aligned(seen.begin, kBlockKeys); first < seen.end; first += kBlockKeys) {
      const Range block = {std::max(first, aligned(seen.begin, nr_)),
                           std::min(first + kBlockKeys, seen.end)};
      pack(block);
      const int mr = kernels_.gemm->f32.mr;
      for (int64_t top = rows_.begin; top < rows_.end; top += mr)
        add_block({top, std::min(top + mr, rows_.end)}, block);
    }
    normalise();
  }

 private:
  Range visible(Range rows, Range keys) const {
    return window_of(op_, {rows.begin + shift_, rows.end + shift_}, keys);
  }

  // Blocks and panels count from the first live key, so a key always falls in the same lane.
  int64_t aligned(int64_t key, int64_t step) const { return key - (key - live_.begin) % step; }

  void pack(Range block) {
    for (int64_t first = block.begin; first < block.end; first += nr_) {
      kernels_.copy->transpose(keys_.row(first), keys_.stride,
                               key_panels_ + (first - block.begin) * key_size_, nr_,
                               std::min(nr_, block.end - first), key_size_);
    }
    for (int64_t key = block.begin; key < block.end; ++key) {
      float* row = value_panels_ + (key - block.begin) * nr_;
      for (int64_t left = 0; left < value_size_; left += nr_, row += kBlockKeys * nr_) {
        const int64_t count = std::min(nr_, value_size_ - left);
        // A weight of 0 times NaN is NaN, so the values of keys that are left out become zeros.
        flags_ && !flags_[key] ? std::fill_n(row, count, 0.f)
                               : std::copy_n(values_.row(key) + left, count, row);
      }
    }
    // The bias is the same along each diagonal, so one value for each serves the whole block.
    const int64_t nearest = block.begin - (rows_.end - 1 + shift_);
    for (int64_t i = 0; relative_bias_.data && i < rows_.size() + block.size() - 1; ++i)
      diagonals_[i] = relative_bias_.data[relative_index(op_, nearest + i)];
  }

  void multiply(Range rows, const float* a, int64_t lda, TileArgs tile) const {
    tile.prefetch = uintptr_t(tile.b);
    gemm_block(kernels_.gemm->f32, tile, a, lda * kFloatBytes, int(rows.size()));
  }

  void compute_scores(Range rows, Range keys, Range block) {
    const int64_t skipped = keys.begin - block.begin;
    epilogue_.addend = mask_.data            ? mask_.row(rows.begin) + keys.begin
                       : relative_bias_.data ? diagonals_ + (rows_.end - 1 - rows.begin) + skipped
                                             : nullptr;
    epilogue_.addend_stride = mask_.data ? mask_.stride : -1;
    multiply(rows, queries_.row(rows.begin), queries_.stride,
             {.kc = key_size_,
              .b = key_panels_ + skipped * key_size_,
              .panel_stride = key_size_ * nr_ * kFloatBytes,
              .cols = keys.size(),
              .out = {scores_, kScoreStride, &epilogue_, 0, 0}});
    for (int64_t query = rows.begin; query < rows.end; ++query) {
      float* const row = scores_ + (query - rows.begin) * kScoreStride;
      if (const float threshold = op_.mask_threshold; mask_.data && threshold == threshold) {
        std::transform(row, row + keys.size(), mask_.row(query) + keys.begin, row,
                       [=](float score, float bias) { return bias <= threshold ? bias : score; });
      }
      for (int64_t key = 0; flags_ && key < keys.size(); ++key) {
        if (!flags_[keys.begin + key]) row[key] = -INFINITY;
      }
      const Range own = visible({query, query + 1}, keys);
      std::fill(row, row + (std::min(own.begin, keys.end) - keys.begin), -INFINITY);
      std::fill(row + (std::min(own.end, keys.end) - keys.begin), row + keys.size(), -INFINITY);
    }
  }

  // Adds what one block of keys gives to one tile of queries.
  void add_block(Range rows, Range block) {
    Range keys = visible(rows, block);
    if (keys.size() == 0) return;
    keys.begin = aligned(keys.begin, nr_);
    // Rows are far apart, so these come from L2 or beyond while the scores are computed.
    prefetch(dst_, rows, value_size_);
    prefetch(queries_, {rows.end, std::min(rows.end + rows.size(), rows_.end)}, key_size_);
    compute_scores(rows, keys, block);
    const int count = int(rows.size());
    float *peaks = peaks_ + (rows.begin - rows_.begin), *sums = sums_ + (rows.begin - rows_.begin);
    float factors[kMaxMr];
    kernels_.attention->online_softmax({scores_, kScoreStride, count, keys.size()}, peaks, sums,
                                       factors);
    for (int i = 0; op_.softmax_kind == ps_softmax_nan_as_zero && i < count; ++i) {
      if (!std::isnan(sums[i])) continue;
      std::fill_n(scores_ + i * kScoreStride, keys.size(), 0.f);
      factors[i] = 0;
    }
    const bool continues = visible(rows, live_).begin < block.begin;
    if (continues)
      kernels_.attention->scale_rows({dst_.row(rows.begin), dst_.stride, count, value_size_},
                                     factors);
    multiply(rows, scores_, kScoreStride,
             {.kc = keys.size(),
              .b = value_panels_ + (keys.begin - block.begin) * nr_,
              .panel_stride = kBlockKeys * nr_ * kFloatBytes,
              .cols = value_size_,
              .accumulate = continues,
              .out = {dst_.row(rows.begin), dst_.stride, nullptr, 0, 0}});
  }

  void normalise() {
    const bool hides_nan = op_.softmax_kind == ps_softmax_nan_as_zero;
    for (int64_t query = rows_.begin; query < rows_.end; ++query) {
      float& sum = sums_[query - rows_.begin];
      if (sum == 0 && !span_of(flags_, 1, visible({query, query + 1}, live_)).size()) {
        std::fill_n(dst_.row(query), value_size_, 0.f);
      } else {
        sum = hides_nan && !(sum > 0) ? 0 : 1 / sum;
      }
    }
    kernels_.attention->scale_rows(
        {dst_.row(rows_.begin), dst_.stride, int(rows_.size()), value_size_}, sums_);
  }

  const Kernels& kernels_;
  const ps_attention_desc_t& op_;
  const int64_t nr_, key_size_, value_size_;
  const int64_t shift_;  // from a query's index to its own key's
  const int64_t key_head_;
  const Head<> queries_, keys_, values_, mask_, relative_bias_, dst_;
  const uint8_t* flags_;  // NULL unless some key within `live_` is left out
  const Range rows_, live_;
  float *const key_panels_, *const value_panels_;
  Epilogue epilogue_ = {};
  float peaks_[kMaxTaskRows], sums_[kMaxTaskRows], diagonals_[kMaxTaskRows + kBlockKeys];
  alignas(kAlignment) float scores_[kMaxMr * kScoreStride];
};

// Cuts the work into tasks: by sequence, then by queries, then by head.
class Attention {
 public:
  Attention(Request& request, const Kernels& kernels)
      : kernels_(&kernels),
        op_(request.op<ps_attention_desc_t>()),
        live_rows_(request.attr.live_rows),
        heads_(op_.dst_desc.dims[1]),
        queries_(op_.dst_desc.dims[2]),
        sequences_(present(op_.lengths_desc) ? op_.lengths_desc.dims[0] + 1 : 0),
        threads_(
            threads_for(request.threads, element_count(op_.dst_desc) / 4 * op_.keys_desc.dims[2])),
        offsets_(request.reserve_scratch<int64_t>(2 * (sequences_ + 1))) {
    const int mr = kernels.gemm->f32.mr, nr = kernels.gemm->f32.nr;
    const int64_t parts = few_parts(threads_, element_count(op_.dst_desc, 0, 2), 1, queries_);
    task_tiles_ = std::clamp<int64_t>(ceil_div(queries_, parts * mr), 1, kMaxTaskRows / mr);
    panels_ = {request, threads_,
               kBlockKeys * (op_.keys_desc.dims[3] + round_up(op_.values_desc.dims[3], nr))};
  }

  void operator()(const Args& args) const { sequences_ ? run_packed(args) : run_batched(args); }

 private:
  int64_t parts_of(int64_t rows) const {
    return ceil_div(rows, task_tiles_ * kernels_->gemm->f32.mr);
  }

  // Parts are whole tiles, so the tiles are the same on any number of threads.
  Range part_of(Range rows, int64_t index) const {
    const int mr = kernels_->gemm->f32.mr;
    const Range tiles = split(ceil_div(rows.size(), mr), parts_of(rows.size()), index);
    return {rows.begin + tiles.begin * mr, std::min(rows.end, rows.begin + tiles.end * mr)};
  }

  void run_batched(const Args& args) const {
    const int64_t parts = parts_of(queries_);
    parallel_for(threads_, op_.dst_desc.dims[0] * heads_ * parts, [&](int64_t task, int thread) {
      const int64_t head = task / parts;
      attend(args, thread,
             {head / heads_,
              head % heads_,
              part_of({0, queries_}, task % parts),
              {0, op_.keys_desc.dims[2]}});
    });
  }

  void run_packed(const Args& args) const {
    int64_t *starts = args.scratch<int64_t>(offsets_), *first_parts = starts + sequences_ + 1;
    sequence_offsets(op_, args, starts);
    first_parts[0] = 0;
    for (int64_t i = 0; i < sequences_; ++i)
      first_parts[i + 1] = first_parts[i] + parts_of(starts[i + 1] - starts[i]);
    parallel_for(threads_, first_parts[sequences_] * heads_, [&](int64_t task, int thread) {
      const int64_t part = task / heads_;
      const int64_t i =
          std::upper_bound(first_parts, first_parts + sequences_, part) - first_parts - 1;
      const Range rows = {starts[i], starts[i + 1]};
      attend(args, thread, {0, task % heads_, part_of(rows, part - first_parts[i]), rows});
    });
  }

  void attend(const Args& args, int thread, Task task) const {
    const Head<uint8_t> wanted(args, PS_ARG_LIVE_ROWS, live_rows_, task.batch, task.head);
    task.rows = span_of(wanted.data, wanted.stride, task.rows);
    if (task.rows.size())
      OnlineAttention(*kernels_, op_, args, task, panels_.of(args, thread)).run();
  }

  const Kernels* kernels_;
  ps_attention_desc_t op_;
  Desc live_rows_;
  int64_t heads_, queries_;
  int64_t sequences_;  // 0 unless they are packed
  int threads_;
  int64_t offsets_, task_tiles_;
  PerThread<> panels_;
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
  return Attention(request, kernels);
}

}  // namespace primserve
