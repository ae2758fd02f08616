// One row of a decoder's logits, from which a token is picked.
#pragma once

#include <cstdint>
#include <span>

namespace primserve {

struct Penalties {
  float repetition, presence, frequency;
};

// Each keeps the tokens above some probability, and all that tie with the last.
struct Truncation {
  int64_t top_k;
  float top_p, min_p;
};

// A number in [0, 1) that depends on these alone, so nothing needs to remember a generator's state.
double uniform_at(uint64_t seed, uint64_t stream, uint64_t position);

// The row itself is never changed, and nothing is sorted.
class Logits {
 public:
  static int64_t scratch_floats(int64_t vocabulary);

  Logits(std::span<const float> row, float* scratch);

  // It must be the first change. `tokens` are the prompt's and then the answer's.
  void penalize(std::span<const int32_t> tokens, int64_t prompt_length, Penalties penalties);
  void add_biases(std::span<const int32_t> tokens, const float* biases);
  void keep_only(std::span<const uint32_t> allowed);

  // -1 if the best logit is not finite. Nothing may be called after it.
  int32_t pick(float temperature, Truncation truncation, double uniform);

  // Given the first of `tokens`, fills in the likeliest after it, and all their log-probabilities.
  void score(std::span<int32_t> tokens, float* logprobs);

 private:
  std::span<const float> block(int64_t index) const;
  float* editable();
  void find_peaks();
  void weigh(float peak, float temperature);
  double total() const;
  std::span<float> gather(float least);
  float top_k_cutoff(int64_t k);
  float top_p_cutoff(float p);
  void drop_below(float cutoff);
  int32_t draw(double uniform) const;

  const float* values_;  // the row; or `copy_`, with changed logits and later their weights
  int64_t size_, blocks_;
  float *copy_, *candidates_;
  float *peaks_, *sums_;  // of each block
};

}  // namespace primserve
