#include "tensor/unbroadcast.h"

#include "kernels/elementwise.h"
#include "kernels/reduce.h"
#include "tensor/axis_layout.h"

namespace primserve {

Unbroadcast::Unbroadcast(Request& request, const Kernels& kernels, const Desc& data,
                         const Desc& result, int sums)
    : kernels_(&kernels), threads_(request.threads), sums_(sums), results_(element_count(result)) {
  LoopNest outer = LoopNest::over({data, result});
  const LoopNest::Loop inner = outer.take_innermost();
  row_ = inner.size;
  varies_ = inner.strides[1] != 0;
  std::vector<LoopNest::Loop> kept, summed;
  for (const LoopNest::Loop& loop : outer.loops())
    (loop.strides[1] ? kept : summed).push_back(loop);
  (varies_ ? kept : summed)
      .push_back({ceil_div(row_, kChunkInL1), {kChunkInL1, varies_ * kChunkInL1, kChunkInL1}});
  kept_ = LoopNest(kept);
  summed_ = LoopNest(summed);
  // Sums are cut into parts by the shape alone, so that threads cannot change their order: enough
  // parts to give a large machine its tasks, each long enough to dwarf its partial results.
  constexpr int64_t kTasks = 128, kShortestPart = 16;
  splits_ = std::min(ceil_div(kTasks, kept_.size()), ceil_div(summed_.size(), kShortestPart));
  scratch_ = request.reserve_scratch(sums_ * splits_ * results_);
}

void Unbroadcast::sum_part(float* partials, const Offsets& origin, int64_t part,
                           const Body& body) const {
  const int64_t width = varies_ ? std::min(kChunkInL1, row_ - origin[2]) : 1;
  Buffers spare, totals;
  for (int i = 0; i < sums_; ++i) std::fill_n(totals[i], width, 0.f);
  summed_.walk(split(summed_.size(), splits_, part), [&](const Offsets& at) {
    const int64_t count = std::min(kChunkInL1, row_ - origin[2] - at[2]);
    const Terms terms = body(origin[0] + at[0], origin[1], count, spare);
    for (int i = 0; i < sums_; ++i) {
      if (varies_) {
        kernels_->elementwise->binary(ps_binary_add, {totals[i], true}, {terms[i], true}, totals[i],
                                      count);
      } else {
        float sum;
        kernels_->reduce->reduce(Fold::kSum, terms[i], &sum, {count, 1, 1});
        totals[i][0] += sum;
      }
    }
  });
  for (int i = 0; i < sums_; ++i)
    std::copy_n(totals[i], width, partials + (i * splits_ + part) * results_ + origin[1]);
}

void Unbroadcast::run(const Args& args, const std::array<float*, kMaxSums>& results,
                      const Body& body) const {
  float* partials = args.scratch(scratch_);
  const int64_t kept = kept_.size(), cost = summed_.size() / splits_ * std::min(row_, kChunkInL1);
  parallel_ranges(threads_, splits_ * kept, cost, [&](Range items, int) {
    for (int64_t item = items.begin; item < items.end; ++item)
      sum_part(partials, kept_.at(item % kept), item / kept, body);
  });
  AxisLayout{sums_, splits_, results_}.for_each(threads_, [&](int64_t at, int64_t to, Axes axes) {
    kernels_->reduce->reduce(Fold::kSum, partials + at, results[to / results_] + to % results_,
                             axes);
  });
}

}  // namespace primserve
