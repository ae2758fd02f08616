// A nest of loops over several strided tensors at once.
#pragma once

#include "platform/thread_pool.h"
#include "tensor/descriptor.h"

namespace primserve {

// A destination, three sources and the operands of four post-ops.
constexpr int kMaxOperands = 8;
using Offsets = std::array<int64_t, kMaxOperands>;

// A few pieces of rows this long stay in L1 together, and each is worth a call.
constexpr int64_t kChunkInL1 = 1024;

class LoopNest {
 public:
  struct Loop {
    int64_t size = 1;
    Offsets strides = {};
  };

  // Operand 0 sets the order of the loops. Those that all operands allow are merged.
  explicit LoopNest(std::vector<Loop> loops);

  // Loops over the first of these plain tensors, to which the others broadcast.
  static LoopNest over(const std::vector<Desc>& tensors);

  // Takes out a loop, for the caller to run by itself.
  Loop take(size_t index);
  Loop take_innermost() { return loops_.empty() ? Loop{} : take(loops_.size() - 1); }

  const std::vector<Loop>& loops() const { return loops_; }
  int64_t size() const;

  Offsets at(int64_t iteration) const {
    Offsets offsets = {};
    for (auto loop = loops_.rbegin(); iteration; iteration /= loop++->size)
      advance(offsets, *loop, iteration % loop->size);
    return offsets;
  }

  // Calls body(offsets) for a range of the iterations.
  template <class Body>
  void walk(Range range, const Body& body) const {
    std::array<int64_t, PS_MAX_NDIMS + 2> index;
    Offsets offsets = {};
    const int depth = int(loops_.size());
    for (int64_t level = depth - 1, left = range.begin; level >= 0; --level) {
      index[level] = left % loops_[level].size;
      left /= loops_[level].size;
      advance(offsets, loops_[level], index[level]);
    }
    for (int64_t i = range.begin; i < range.end; ++i) {
      body(offsets);
      for (int level = depth - 1; level >= 0; --level) {
        const Loop& loop = loops_[level];
        for (int o = 0; o < kMaxOperands; ++o) offsets[o] += loop.strides[o];
        if (++index[level] < loop.size) break;
        advance(offsets, loop, -loop.size);
        index[level] = 0;
      }
    }
  }

  // Calls body(offsets, count) on pieces of at most `longest` of `inner`, within each iteration.
  // One step of `inner` touches `cost` elements.
  template <class Body>
  void for_each_chunk(int threads, const Loop& inner, int64_t longest, int64_t cost,
                      const Body& body) const {
    const int64_t pieces = ceil_div(inner.size, longest);
    parallel_ranges(
        threads, size() * pieces, std::min(inner.size, longest) * cost, [&](Range range, int) {
          int64_t item = range.begin, index = item % pieces;
          walk({range.begin / pieces, ceil_div(range.end, pieces)}, [&](const Offsets& origin) {
            for (; index < pieces && item < range.end; ++index, ++item) {
              const Range part = piece(inner.size, longest, index);
              Offsets offsets = origin;
              if (index) advance(offsets, inner, part.begin);
              body(offsets, part.size());
            }
            index = 0;
          });
        });
  }

  static void advance(Offsets& offsets, const Loop& loop, int64_t steps) {
    for (int o = 0; o < kMaxOperands; ++o) offsets[o] += loop.strides[o] * steps;
  }

 private:
  std::vector<Loop> loops_;  // outermost first
};

}  // namespace primserve
