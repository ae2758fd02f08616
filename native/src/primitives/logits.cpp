#include "primitives/logits.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "core/range.h"
#include "kernels/elementwise.h"
#include "kernels/reduce.h"
#include "platform/cpu.h"

namespace primserve {
namespace {

// Vector kernels sum up each block, and scalar code then reads only the few blocks that matter.
// Smaller blocks would spend more on calling the kernels than on running them.
constexpr int64_t kBlock = 256;

// Below this only the best logit keeps any weight, and the reciprocal may not be a float.
constexpr float kColdest = 1e-6f;

const Kernels& kernels() { return usable_kernels().front(); }

float fold(Fold how, std::span<const float> values) {
  float result = 0;
  kernels().reduce->reduce(how, values.data(), &result, {int64_t(values.size()), 1, 1});
  return result;
}

double sum_of(std::span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

// Puts the value that is `rank` places from the largest at that index, with the larger ones first.
float select(std::span<float> values, int64_t rank) {
  std::ranges::nth_element(values, values.begin() + rank, std::greater());
  return values[rank];
}

// The weight that `target` falls in, which is then made relative to that weight's start. If
// rounding has put it past the end, it falls in the last that is not zero.
int64_t locate(std::span<const float> weights, double& target) {
  int64_t last = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (target < weights[i]) return i;
    target -= weights[i];
    if (weights[i] > 0) last = i;
  }
  target = INFINITY;
  return last;
}

// The output function of SplitMix64.
uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

}  // namespace

double uniform_at(uint64_t seed, uint64_t stream, uint64_t position) {
  return double(mix(mix(mix(seed) ^ stream) ^ position) >> 11) * 0x1p-53;
}

int64_t Logits::scratch_floats(int64_t vocabulary) {
  return 2 * round_up(vocabulary, kBlock) + round_up(2 * ceil_div(vocabulary, kBlock), kBlock);
}

Logits::Logits(std::span<const float> row, float* scratch)
    : values_(row.data()),
      size_(row.size()),
      blocks_(ceil_div(size_, kBlock)),
      copy_(scratch),
      candidates_(copy_ + blocks_ * kBlock),
      peaks_(candidates_ + blocks_ * kBlock),
      sums_(peaks_ + blocks_) {}

void Logits::penalize(std::span<const int32_t> tokens, int64_t prompt_length, Penalties penalties) {
  const auto [repetition, presence, frequency] = penalties;
  if (repetition == 1 && presence == 0 && frequency == 0) return;
  const float* row = values_;
  float* logits = editable();
  // Starting from the row each time penalises a token once, however often it occurs.
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    const float logit = row[tokens[i]];
    logits[tokens[i]] =
        (logit > 0 ? logit / repetition : logit * repetition) - (i < prompt_length ? 0 : presence);
  }
  for (const int32_t token : tokens.subspan(prompt_length)) logits[token] -= frequency;
}

void Logits::add_biases(std::span<const int32_t> tokens, const float* biases) {
  for (size_t i = 0; i < tokens.size(); ++i) editable()[tokens[i]] += biases[i];
}

void Logits::keep_only(std::span<const uint32_t> allowed) {
  float* logits = editable();
  for (int64_t first = 0; first < size_; first += 32) {
    const uint32_t word = first / 32 < std::ssize(allowed) ? allowed[first / 32] : 0;
    if (word == 0) {
      std::fill_n(logits + first, 32, -INFINITY);  // the copy has whole blocks
      continue;
    }
    for (uint32_t banned = ~word; banned; banned &= banned - 1)
      logits[first + __builtin_ctz(banned)] = -INFINITY;
  }
}

int32_t Logits::pick(float temperature, Truncation truncation, double uniform) {
  find_peaks();
  const float peak = fold(Fold::kMax, {peaks_, size_t(blocks_)});
  if (!std::isfinite(peak)) return -1;
  if (temperature < kColdest) {
    const std::span<const float> best = block(std::find(peaks_, peaks_ + blocks_, peak) - peaks_);
    return int32_t(&*std::ranges::max_element(best) - values_);
  }
  weigh(peak, temperature);
  const auto [top_k, top_p, min_p] = truncation;
  if (top_k > 0 && top_k < size_) drop_below(top_k_cutoff(top_k));
  // The best token weighs 1, so min_p is a cutoff as it is.
  if (top_p < 1 || min_p > 0) drop_below(std::max(top_p < 1 ? top_p_cutoff(top_p) : 0, min_p));
  return draw(uniform);
}

void Logits::score(std::span<int32_t> tokens, float* logprobs) {
  const std::span<int32_t> best = tokens.subspan(1);
  const auto is_likelier = [&](int32_t a, int32_t b) { return values_[a] > values_[b]; };
  size_t found = 0;
  for (int32_t token = 0; token < size_ && !best.empty(); ++token) {
    if (found == best.size() && !is_likelier(token, best.back())) continue;
    size_t place = found < best.size() ? found++ : found - 1;
    for (; place > 0 && is_likelier(token, best[place - 1]); --place) best[place] = best[place - 1];
    best[place] = token;
  }
  kernels().reduce->softmax(ps_softmax_log, values_, copy_, {size_, 1, 1});
  for (size_t i = 0; i < tokens.size(); ++i) logprobs[i] = copy_[tokens[i]];
}

std::span<const float> Logits::block(int64_t index) const {
  return {values_ + index * kBlock, size_t(std::min(kBlock, size_ - index * kBlock))};
}

float* Logits::editable() {
  if (values_ != copy_) std::copy_n(std::exchange(values_, copy_), size_, copy_);
  return copy_;
}

void Logits::find_peaks() {
  for (int64_t i = 0; i < blocks_; ++i) peaks_[i] = fold(Fold::kMax, block(i));
}

// A token's weight is its probability over that of the best.
void Logits::weigh(float peak, float temperature) {
  const float factor = 1 / temperature;
  const ElementwiseKernels& elementwise = *kernels().elementwise;
  for (int64_t i = 0; i < blocks_; ++i) {
    const size_t count = block(i).size();
    float* weights = copy_ + i * kBlock;
    elementwise.binary(ps_binary_sub, {block(i).data(), true}, {&peak, false}, weights, count);
    elementwise.binary(ps_binary_mul, {weights, true}, {&factor, false}, weights, count);
    elementwise.eltwise({ps_eltwise_exp, 0, 0, 1, {}, 0}, weights, weights, count);
    peaks_[i] = fold(Fold::kMax, {weights, count});
    sums_[i] = fold(Fold::kSum, {weights, count});
  }
  values_ = copy_;
}

double Logits::total() const { return sum_of({sums_, size_t(blocks_)}); }

// Copies of the weights from `least` up.
std::span<float> Logits::gather(float least) {
  size_t count = 0;
  for (int64_t i = 0; i < blocks_; ++i) {
    if (peaks_[i] < least) continue;
    for (const float weight : block(i)) {
      candidates_[count] = weight;
      count += weight >= least;
    }
  }
  return {candidates_, count};
}

float Logits::top_k_cutoff(int64_t k) {
  // The peaks of the k best blocks are k tokens, so nothing below them can be needed.
  std::copy_n(peaks_, blocks_, candidates_);
  const float least = k <= blocks_ ? select({candidates_, size_t(blocks_)}, k - 1) : 0;
  return select(gather(least), k - 1);
}

float Logits::top_p_cutoff(float p) {
  // A few tokens hold most of the weight, so the search begins near the top. Each round reaches
  // four bits lower, and what lies below 2^-48 cannot add up to the rounding of p.
  constexpr float kReach = 0x1p-4f, kNegligible = 0x1p-48f;
  double wanted = p * total();
  float least = kReach;
  std::span<float> open = gather(least);
  while (sum_of(open) < wanted && least > kNegligible) open = gather(least *= kReach);
  // The lightest token that is needed lies among those still open, which each round halves.
  while (open.size() > 1) {
    const size_t half = open.size() / 2;
    select(open, half);
    const double heavier = sum_of(open.first(half));
    open = heavier >= wanted ? open.first(half) : open.subspan(half);
    if (heavier < wanted) wanted -= heavier;
  }
  return open[0];
}

void Logits::drop_below(float cutoff) {
  for (int64_t i = 0; i < blocks_; ++i) {
    if (peaks_[i] < cutoff) {
      peaks_[i] = sums_[i] = 0;  // so the block is never read again
      continue;
    }
    // A whole block, even at the end of the row, lets the compiler use vectors.
    for (float& weight : std::span<float, kBlock>(copy_ + i * kBlock, kBlock))
      weight = weight < cutoff ? 0 : weight;
    sums_[i] = fold(Fold::kSum, block(i));
  }
}

int32_t Logits::draw(double uniform) const {
  double target = uniform * total();
  const int64_t index = locate({sums_, size_t(blocks_)}, target);
  return int32_t(index * kBlock + locate(block(index), target));
}

}  // namespace primserve
