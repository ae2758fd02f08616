/* Picks and scores a decoder's tokens, from its logits.
 *
 * This header is private to the Python package. It is not installed, it may change in any release,
 * and the token ids and sizes that it is given are trusted.
 */
#ifndef PRIMSERVE_SAMPLER_H
#define PRIMSERVE_SAMPLER_H

#include "primserve.h"

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#pragma GCC visibility push(default)
#endif

/* `scratch` has ps_sampler_get_scratch_size bytes for each of the threads. */
typedef struct {
  int64_t vocabulary;
  int threads;
  float* scratch;
} ps_sampler_t;

/* How the next token of one sequence is picked. The settings apply in this order. */
typedef struct {
  int32_t* tokens; /* the prompt's, and then the answer's */
  int64_t prompt_length, length;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int64_t nbiases;
  const int32_t* biased_tokens;
  const float* biases;
  const uint32_t* allowed; /* a bit for each token, or NULL. Tokens past its end are not allowed */
  int64_t allowed_words;
  float temperature;
  int64_t top_k; /* 0 keeps all */
  float top_p, min_p;
  uint64_t seed, stream; /* with `length`, all that the random number depends on */
  int64_t nstops;
  const int32_t* stop_tokens;
} ps_sampling_t;

/* A decoder's plan that has just run on one token of each sequence, and those of its buffers that
 * change from one token to the next. */
typedef struct {
  const_ps_plan_t plan;
  size_t nbuffers;
  void* const* buffers;
  void* scratchpad;
  int32_t *input_ids, *past_lengths;
  const float* logits;
} ps_decoder_step_t;

size_t ps_sampler_get_scratch_size(int64_t vocabulary);

/* Picks a token from each of `rows`. It is -1 where the best allowed logit is not finite. */
ps_status_t ps_sampler_pick(const ps_sampler_t* sampler, const float* logits, size_t count,
                            const int64_t* rows, ps_sampling_t* const* samplings, int32_t* picked);

/* Up to `most` times: appends a token to each sequence, and runs the plan on those. It ends early
 * rather than append a stop token or none, so the logits are always left to pick from. */
ps_status_t ps_sampler_run_ahead(const ps_sampler_t* sampler, const ps_decoder_step_t* step,
                                 size_t count, ps_sampling_t* const* samplings, int64_t most,
                                 int64_t* done);

/* `tokens` and `logprobs` are [count, 1 + alternatives]. Given the first token for each of `rows`,
 * it fills in the likeliest ones after that, and the log-probabilities of them all. */
ps_status_t ps_sampler_score(const ps_sampler_t* sampler, const float* logits, size_t count,
                             const int64_t* rows, int64_t alternatives, int32_t* tokens,
                             float* logprobs);

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif

#endif
