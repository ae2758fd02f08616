// The online softmax over blocks of keys, which serves encoders and decoders alike.
#pragma once

#include "kernels/attention.h"
#include "primitives/attention/attention.h"

namespace primserve {

// One batch of a tensor [N, H, rows, cols], any axis of which may broadcast.
template <class T = float>
struct Heads {
  static Heads of(const Args& args, int role, const Desc& desc, int64_t batch = 0) {
    if (!present(desc)) return {};
    const auto step = [&](int axis) { return desc.dims[axis] == 1 ? 0 : stride(desc, axis); };
    return {args.get<T>(role) + batch * step(0), step(1), step(2)};
  }

  // The part that begins at this head and row.
  Heads from(int64_t head, int64_t row) const { return {at(head, row), head_stride, row_stride}; }
  T* at(int64_t head, int64_t row) const { return data + head * head_stride + row * row_stride; }

  T* data = nullptr;
  int64_t head_stride = 0, row_stride = 0;
};

// Some tokens of one head of the keys and values.
inline Tokens tokens_of(const Heads<>& keys, const Heads<>& values, int64_t head, Range rows) {
  return {keys.at(head, rows.begin), keys.row_stride, values.at(head, rows.begin),
          values.row_stride, int(rows.size())};
}

AttentionSettings settings_of(const ps_attention_desc_t& op, ps_data_type_t page_type);

// A task that has to pack the keys does so anew. This many rows make that about 1% of its time.
constexpr int64_t kMaxTaskRows = 170 * kTileQueries;

// Part `index` of `rows`. Parts are whole tiles, so the tiles are the same however many there are.
inline Range whole_tiles(int64_t rows, int64_t parts, int64_t index) {
  const Range tiles = split(ceil_div(rows, kTileQueries), parts, index);
  return {tiles.begin * kTileQueries, std::min(rows, tiles.end * kTileQueries)};
}

// The queries of one task. The `group` heads that share their keys are one product, in which row r
// is head r % group of token r / group.
struct Queries {
  Heads<> queries, dst;
  int64_t group;
  Range rows;
  int64_t first_position;  // the key that is token 0's own
  Range keys;              // those of the sequence
};

class OnlineAttention {
 public:
  OnlineAttention(const AttentionKernels& kernels, const ps_attention_desc_t& op,
                  const AttentionSettings& settings, const Queries& task);

  Range tokens() const { return tokens_; }

  // The keys that any of these tokens sees.
  Range visible(Range tokens) const {
    return window_of(op_, {tokens.begin + task_.first_position, tokens.end + task_.first_position},
                     task_.keys);
  }

  // Adds the block that begins at key `first`, to which column 0 of the biases belongs, if there
  // are any. Blocks must come in order. After the last one that it sees, a row's dst is final if
  // `finishes`.
  void add_block(KeyBlock block, int64_t first, const Heads<>& biases = {}, bool finishes = true);

  const float* peaks() const { return peaks_; }
  const float* sums() const { return sums_; }

 private:
  const AttentionKernels& kernels_;
  const ps_attention_desc_t& op_;
  const AttentionSettings& settings_;
  const Queries task_;
  const Range tokens_;
  float peaks_[kMaxTaskRows], sums_[kMaxTaskRows];
};

}  // namespace primserve
