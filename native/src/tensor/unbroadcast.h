// The gradient of a broadcast: sums over a tensor, down to a shape that broadcasts to it.
#pragma once

#include "core/primitive.h"
#include "tensor/loop_nest.h"

namespace primserve {

// Makes one or two such sums in a pass, of terms that the caller computes a piece at a time.
class Unbroadcast {
 public:
  static constexpr int kMaxSums = 2;
  using Buffers = float[kMaxSums][kChunkInL1];
  using Terms = std::array<const float*, kMaxSums>;
  // Called once for each piece of the data, with the offsets of the piece and of its results.
  using Body = FunctionRef<Terms(int64_t at, int64_t result_at, int64_t count, Buffers& spare)>;

  // Both are dense in the same order, and not empty.
  Unbroadcast(Request& request, const Kernels& kernels, const Desc& data, const Desc& result,
              int sums);

  // Whether each element of a piece has a result of its own.
  bool varies() const { return varies_; }

  void run(const Args& args, const std::array<float*, kMaxSums>& results, const Body& body) const;

 private:
  void sum_part(float* partials, const Offsets& origin, int64_t part, const Body& body) const;

  const Kernels* kernels_;
  int threads_;
  int sums_;
  int64_t results_;
  int64_t row_;
  bool varies_;
  // Their operands are the data, the result, and the position in a row.
  LoopNest kept_{std::vector<LoopNest::Loop>()}, summed_ = kept_;
  int64_t splits_;
  int64_t scratch_;
};

}  // namespace primserve
