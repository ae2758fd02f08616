#include "api/sampler.h"

#include <vector>

#include "core/error.h"
#include "platform/fp_mode.h"
#include "platform/thread_pool.h"
#include "primitives/logits.h"

using namespace primserve;

namespace {

// A row is one thread's work from start to end, so its result does not depend on the others.
template <class Body>
ps_status_t for_each_row(const ps_sampler_t* sampler, const float* logits, size_t count,
                         const int64_t* rows, Body body) {
  return guard([&] {
    const auto [vocabulary, threads, scratch] = deref(sampler);
    const FlushDenormals flush;
    parallel_for(int(std::clamp<size_t>(count, 1, threads)), count, [&](int64_t i, int thread) {
      body(i, Logits({logits + rows[i] * vocabulary, size_t(vocabulary)},
                     scratch + thread * Logits::scratch_floats(vocabulary)));
    });
  });
}

int32_t pick(Logits logits, const ps_sampling_t& how) {
  logits.penalize({how.tokens, size_t(how.length)}, how.prompt_length,
                  {how.repetition_penalty, how.presence_penalty, how.frequency_penalty});
  logits.add_biases({how.biased_tokens, size_t(how.nbiases)}, how.biases);
  if (how.allowed) logits.keep_only({how.allowed, size_t(how.allowed_words)});
  return logits.pick(how.temperature, {how.top_k, how.top_p, how.min_p},
                     uniform_at(how.seed, how.stream, how.length));
}

bool ends(const ps_sampling_t& how, int32_t token) {
  return token < 0 || std::count(how.stop_tokens, how.stop_tokens + how.nstops, token) > 0;
}

}  // namespace

size_t ps_sampler_get_scratch_size(int64_t vocabulary) {
  return Logits::scratch_floats(vocabulary) * sizeof(float);
}

ps_status_t ps_sampler_pick(const ps_sampler_t* sampler, const float* logits, size_t count,
                            const int64_t* rows, ps_sampling_t* const* samplings, int32_t* picked) {
  return for_each_row(sampler, logits, count, rows,
                      [&](int64_t i, Logits row) { picked[i] = pick(row, *samplings[i]); });
}

ps_status_t ps_sampler_run_ahead(const ps_sampler_t* sampler, const ps_decoder_step_t* step,
                                 size_t count, ps_sampling_t* const* samplings, int64_t most,
                                 int64_t* done) {
  const auto check = [](ps_status_t status) {
    if (status != ps_success) fail(status, last_error());
  };
  return guard([&] {
    std::vector<int64_t> rows(count);
    std::vector<int32_t> picked(count);
    std::iota(rows.begin(), rows.end(), 0);
    for (*done = 0; *done < most; ++*done) {
      check(ps_sampler_pick(sampler, step->logits, count, rows.data(), samplings, picked.data()));
      if (std::ranges::any_of(rows, [&](int64_t i) { return ends(*samplings[i], picked[i]); }))
        return;
      for (size_t i = 0; i < count; ++i) {
        samplings[i]->tokens[samplings[i]->length++] = step->input_ids[i] = picked[i];
        ++step->past_lengths[i];
      }
      check(ps_plan_run(step->plan, step->nbuffers, step->buffers, step->scratchpad, nullptr,
                        nullptr));
    }
  });
}

ps_status_t ps_sampler_score(const ps_sampler_t* sampler, const float* logits, size_t count,
                             const int64_t* rows, int64_t alternatives, int32_t* tokens,
                             float* logprobs) {
  const size_t width = 1 + alternatives;
  return for_each_row(sampler, logits, count, rows, [&](int64_t i, Logits row) {
    row.score({tokens + i * width, width}, logprobs + i * width);
  });
}
