#include "drivers/unbroadcast.h"

#include "drivers/lines.h"

namespace primserve {

Unbroadcast::Unbroadcast(Request& request, const Kernels& kernels, const Desc& data,
                         const Desc& result, int sums)
    : kernels_(&kernels), threads_(request.threads), sums_(sums), results_(element_count(result)) {
  Nest outer = Nest::over({data, result});
  const Nest::Loop inner = outer.take_innermost();
  row_ = inner.extent;
  varies_ = inner.strides[1] != 0;
  std::vector<Nest::Loop> kept, summed;
  for (const Nest::Loop& loop : outer.loops()) (loop.strides[1] ? kept : summed).push_back(loop);
  (varies_ ? kept : summed)
      .push_back({ceil_div(row_, kPieceInL1), {kPieceInL1, varies_ * kPieceInL1, kPieceInL1}});
  kept_ = Nest(kept);
  summed_ = Nest(summed);
  // Sums are cut into slabs by the shape alone, so that threads cannot change their order: enough
  // slabs to give a large machine its tasks, each long enough to dwarf its partial results.
  constexpr int64_t kTasks = 128, kShortestSlab = 16;
  slabs_ = std::min(ceil_div(kTasks, kept_.size()), ceil_div(summed_.size(), kShortestSlab));
  scratch_ = request.reserve_scratch(sums_ * slabs_ * results_);
}

void Unbroadcast::sum_slab(float* partials, const Offsets& origin, int64_t slab,
                           const Body& body) const {
  const int64_t width = varies_ ? std::min(kPieceInL1, row_ - origin[2]) : 1;
  Buffers spare, totals;
  for (int i = 0; i < sums_; ++i) std::fill_n(totals[i], width, 0.f);
  summed_.walk(split(summed_.size(), slabs_, slab), [&](const Offsets& at) {
    const int64_t count = std::min(kPieceInL1, row_ - origin[2] - at[2]);
    const Terms terms = body(origin[0] + at[0], origin[1], count, spare);
    for (int i = 0; i < sums_; ++i) {
      if (varies_) {
        kernels_->binary(ps_binary_add, {totals[i], true}, {terms[i], true}, totals[i], count);
      } else {
        float sum;
        kernels_->reduce(Fold::kSum, terms[i], &sum, {count, 1, 1});
        totals[i][0] += sum;
      }
    }
  });
  for (int i = 0; i < sums_; ++i)
    std::copy_n(totals[i], width, partials + (i * slabs_ + slab) * results_ + origin[1]);
}

void Unbroadcast::run(const Args& args, const std::array<float*, kMaxSums>& results,
                      const Body& body) const {
  float* partials = args.scratch(scratch_);
  const int64_t kept = kept_.size(), cost = summed_.size() / slabs_ * std::min(row_, kPieceInL1);
  parallel_ranges(threads_, slabs_ * kept, cost, [&](Range part, int) {
    for (int64_t item = part.begin; item < part.end; ++item)
      sum_slab(partials, kept_.at(item % kept), item / kept, body);
  });
  LineLayout{sums_, slabs_, results_}.for_each(threads_, [&](int64_t at, int64_t to, Lines lines) {
    kernels_->reduce(Fold::kSum, partials + at, results[to / results_] + to % results_, lines);
  });
}

}  // namespace primserve
