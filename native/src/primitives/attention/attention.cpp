#include "primitives/attention/attention.h"

#include "gemm/gemm.h"
#include "platform/scratch.h"
#include "platform/topology.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

// One head of a tensor [N, H, rows, cols], any axis of which may broadcast.
template <class T>
struct Head {
  Head(T* tensor, const Desc& desc, int64_t batch, int64_t head)
      : data(tensor ? tensor + offset_of(desc, {batch, head}) : nullptr),
        stride(desc.dims[2] == 1 ? 0 : primserve::stride(desc, 2)) {}
  T* row(int64_t index) const { return data + index * stride; }

  T* data;
  int64_t stride;
};

// From the first set flag to the last. Without flags, everything.
Range span_of(const uint8_t* flags, int64_t step, Range range) {
  while (flags && range.size() && !flags[range.begin * step]) ++range.begin;
  while (flags && range.size() && !flags[(range.end - 1) * step]) --range.end;
  return range;
}

class Attention {
 public:
  Attention(Request& request, const Kernels& kernels)
      : kernels_(&kernels),
        op_(request.op<ps_attention_desc_t>()),
        live_rows_(request.attr.live_rows),
        heads_(element_count(op_.dst_desc, 0, 2)),
        queries_(op_.dst_desc.dims[2]),
        key_size_(op_.keys_desc.dims[3]),
        value_size_(op_.values_desc.dims[3]) {
    const int64_t keys = op_.keys_desc.dims[2], cols = kernels.gemm_f32.nr;
    threads_ = threads_for(request.threads, element_count(op_.dst_desc) / 4 * keys);
    // Each part of a head packs its keys anew, so heads are cut only to keep every thread busy.
    parts_ = few_parts(threads_, heads_, 1, queries_);
    score_stride_ = round_up(keys, cols) + kAlignment / sizeof(float);
    // A block of scores leaves most of L2 to the keys and values.
    const int64_t score_floats = l2_bytes() / 4 / sizeof(float);
    block_rows_ =
        round_up(std::clamp<int64_t>(score_floats / score_stride_, 24, 192), kernels.gemm_f32.mr);
    packed_keys_ = {request, threads_, round_up(keys, cols) * key_size_};
    packed_values_ = {request, threads_, keys * round_up(value_size_, cols)};
    scores_ = {request, threads_, block_rows_ * score_stride_};
  }

  void operator()(const Args& args) const {
    parallel_for(threads_, heads_ * parts_, [&](int64_t task, int thread) {
      const int64_t heads = op_.dst_desc.dims[1], head = task / parts_;
      attend(args, head / heads, head % heads, split(queries_, parts_, task % parts_), thread);
    });
  }

 private:
  void multiply(int64_t m, int64_t n, int64_t k, const float* a, int64_t lda, const float* b,
                const Output& c) const {
    gemm(kernels_->gemm_f32, 1, {1, m, n, 1, k},
         [&](int64_t) { return GemmOperands{a, lda * kFloatBytes, b, c}; });
  }

  void pack_keys(Head<float> keys, Range live, float* panels) const {
    const int64_t cols = kernels_->gemm_f32.nr;
    for (int64_t first = live.begin; first < live.end; first += cols, panels += key_size_ * cols) {
      kernels_->transpose(keys.row(first), keys.stride, panels, cols,
                          std::min(cols, live.end - first), key_size_);
    }
  }

  // A weight of 0 times NaN is NaN, so the values of keys that are left out become zeros.
  void pack_values(Head<float> values, Range live, const uint8_t* flags, float* panels) const {
    const int64_t cols = kernels_->gemm_f32.nr;
    for (int64_t key = live.begin; key < live.end; ++key) {
      float* row = panels + (key - live.begin) * cols;
      for (int64_t left = 0; left < value_size_; left += cols, row += live.size() * cols) {
        const int64_t count = std::min(cols, value_size_ - left);
        flags && !flags[key] ? std::fill_n(row, count, 0.f)
                             : std::copy_n(values.row(key) + left, count, row);
      }
    }
  }

  void attend(const Args& args, int64_t batch, int64_t head, Range rows, int thread) const {
    const auto slice = [&]<class T = float>(int role, const Desc& desc, T = {}) {
      return Head<T>(args.get<T>(role), desc, batch, head);
    };
    const Head wanted = slice(PS_ARG_LIVE_ROWS, live_rows_, uint8_t{});
    const uint8_t* flags = slice(PS_ARG_LIVE_KEYS, op_.live_keys_desc, uint8_t{}).data;
    rows = span_of(wanted.data, wanted.stride, rows);
    const Range live = span_of(flags, 1, {0, op_.keys_desc.dims[2]});
    if (rows.size() == 0) return;
    const bool has_holes = flags && std::count(flags + live.begin, flags + live.end, 0);

    float *keys = packed_keys_.of(args, thread), *values = packed_values_.of(args, thread),
          *scores = scores_.of(args, thread);
    pack_keys(slice(PS_ARG_KEYS, op_.keys_desc), live, keys);
    pack_values(slice(PS_ARG_VALUES, op_.values_desc), live, flags, values);
    const Head queries = slice(PS_ARG_QUERIES, op_.queries_desc),
               dst = slice(PS_ARG_DST, op_.dst_desc);
    const Head mask = slice(PS_ARG_MASK, op_.mask_desc);
    Epilogue scale_and_mask = {};
    scale_and_mask.scale = op_.scale;
    scale_and_mask.addend = mask.data;
    scale_and_mask.addend_stride = mask.stride;
    scale_and_mask.addend_scale = 1;

    const int64_t blocks = ceil_div(rows.size(), block_rows_);
    for (int64_t block = 0; block < blocks; ++block) {
      const Range part = split(rows.size(), blocks, block);
      const int64_t top = rows.begin + part.begin;
      multiply(part.size(), live.size(), key_size_, queries.row(top), queries.stride, keys,
               {scores, score_stride_, &scale_and_mask, top, live.begin});
      for (int64_t query = 0; query < part.size(); ++query) {
        float* const row = scores + query * score_stride_;
        if (const float threshold = op_.mask_threshold; mask.data && threshold == threshold) {
          std::transform(row, row + live.size(), mask.row(top + query) + live.begin, row,
                         [=](float score, float bias) { return bias <= threshold ? bias : score; });
        }
        for (int64_t key = 0; has_holes && key < live.size(); ++key) {
          if (!flags[live.begin + key]) row[key] = -INFINITY;
        }
        kernels_->softmax(op_.softmax_kind, row, row, {live.size(), 1, 1});
      }
      multiply(part.size(), value_size_, live.size(), scores, score_stride_, values,
               {dst.row(top), dst.stride, nullptr, 0, 0});
    }
  }

  const Kernels* kernels_;
  ps_attention_desc_t op_;
  Desc live_rows_;
  int64_t heads_, queries_, key_size_, value_size_;
  int threads_;
  int64_t parts_;
  int64_t score_stride_, block_rows_;
  PerThread<> packed_keys_, packed_values_, scores_;
};

}  // namespace

Runner plan_attention(Request& request, const Kernels& kernels) {
  const auto& op = request.op<ps_attention_desc_t>();
  for (const Desc* desc :
       {&op.queries_desc, &op.keys_desc, &op.values_desc, &op.mask_desc, &op.dst_desc}) {
    if (present(*desc) && (desc->data_type != ps_f32 || !is_contiguous(*desc, 3))) return {};
  }
  if (!is_contiguous(op.live_keys_desc, 3) || !is_plain(request.attr.live_rows)) return {};
  if (present(op.mask_desc) && op.mask_desc.dims[3] != op.keys_desc.dims[2]) return {};
  return Attention(request, kernels);
}

}  // namespace primserve
