#include "api/plan.h"

#include <chrono>
#include <cmath>

#include "api/thread_usage.h"
#include "platform/team.h"

using namespace primserve;

namespace {

void bind(ps_plan& plan, const ps_binding_t& binding) {
  require(size_t(binding.step) < plan.steps.size() && binding.buffer >= 0 && binding.offset >= 0,
          "a binding is out of range");
  const ps_plan::Step& step = plan.steps[binding.step];
  const std::vector<Argument>& arguments = step.operation->arguments;
  const auto argument = std::ranges::find(arguments, binding.arg, &Argument::role);
  require(argument != arguments.end(), "step ", binding.step, " has no argument ", binding.arg);
  ps_plan::Place& place = plan.places[step.first_place + (argument - arguments.begin())];
  require(place.buffer < 0, "argument ", binding.arg, " of step ", binding.step, " is repeated");
  const Desc& desc = argument->desc;
  const int64_t bytes = byte_size(desc);
  require(binding.offset <= INT64_MAX - bytes, "a binding is out of range");
  place = {binding.buffer,
           binding.offset + blocking(desc).offset_padding * size_of(desc.data_type)};
  int64_t& needed = plan.buffer_bytes[binding.buffer];
  if (bytes > 0) needed = std::max(needed, binding.offset + bytes);
}

void check_buffers(const ps_plan& plan, size_t nbuffers, void* const* buffers, void* scratchpad) {
  const size_t needed = plan.buffer_bytes.empty() ? 0 : plan.buffer_bytes.rbegin()->first + 1;
  require(nbuffers >= needed && (needed == 0 || buffers) &&
              std::count(buffers, buffers + needed, nullptr) == 0 && scratchpad,
          "the plan needs ", needed, " buffers and a scratchpad");
}

// Advances `index` past each step that succeeds.
void run_steps(const ps_plan& plan, void* const* buffers, void* scratchpad, double* seconds,
               double limit, size_t& index) {
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  void** data = reinterpret_cast<void**>(round_up(intptr_t(scratchpad), alignof(void*)));
  Team team;
  ThreadUsage& usage = ThreadUsage::own();
  const auto start = Clock::now();
  for (auto before = start; index < plan.steps.size();) {
    const ps_plan::Step& step = plan.steps[index];
    std::ranges::transform(plan.places_of(step), data, [&](ps_plan::Place place) {
      return static_cast<std::byte*>(buffers[place.buffer]) + place.offset;
    });
    step.operation->execute(data, static_cast<std::byte*>(scratchpad) + plan.pointer_bytes());
    const auto now = Clock::now();
    if (seconds) seconds[index] = Seconds(now - before).count();
    usage.add_step(Seconds(now - before).count(), team.take_width());
    before = now;
    ++index;
    if (Seconds(now - start).count() >= limit) break;
  }
}

}  // namespace

ps_plan::ps_plan(Operations operations, std::span<const ps_binding_t> bindings) {
  steps.reserve(operations.size());
  places.reserve(bindings.size());
  for (auto& operation : operations) {
    const size_t first = places.size(), count = operation->arguments.size();
    most_arguments = std::max(most_arguments, count);
    scratch_bytes = std::max(scratch_bytes, operation->scratchpad_size());
    places.resize(first + count);
    steps.push_back({std::move(operation), first});
  }
  for (const ps_binding_t& binding : bindings) bind(*this, binding);
  for (size_t i = 0; i < steps.size(); ++i) {
    require(std::ranges::count(places_of(steps[i]), -1, &Place::buffer) == 0,
            "an argument of step ", i, " has no binding");
  }
}

ps_status_t ps_plan_create(ps_plan_t* plan, size_t nsteps, const const_ps_primitive_t* steps,
                           size_t nbindings, const ps_binding_t* bindings) {
  return guard([&] {
    ps_plan::Operations operations;
    for (size_t i = 0; i < nsteps; ++i) {
      operation_of((&deref(steps))[i]);
      operations.push_back(steps[i]->desc.operation);
    }
    publish(plan,
            ps_plan(std::move(operations), {nbindings ? &deref(bindings) : nullptr, nbindings}));
  });
}

size_t ps_plan_get_scratchpad_size(const_ps_plan_t plan) {
  return plan ? plan->pointer_bytes() + plan->scratch_bytes : 0;
}

size_t ps_plan_get_buffer_size(const_ps_plan_t plan, size_t buffer) {
  return plan && plan->buffer_bytes.contains(buffer) ? plan->buffer_bytes.at(buffer) : 0;
}

ps_status_t ps_plan_run(const_ps_plan_t plan, size_t nbuffers, void* const* buffers,
                        void* scratchpad, double* seconds, size_t* failed_step) {
  size_t index = SIZE_MAX;
  const ps_status_t status = guard([&] {
    check_buffers(deref(plan), nbuffers, buffers, scratchpad);
    index = 0;
    run_steps(*plan, buffers, scratchpad, seconds, INFINITY, index);
  });
  if (status != ps_success && failed_step && index != SIZE_MAX) *failed_step = index;
  return status;
}

ps_status_t ps_plan_run_slice(const_ps_plan_t plan, size_t nbuffers, void* const* buffers,
                              void* scratchpad, double* seconds, double limit, size_t* step) {
  return guard([&] {
    check_buffers(deref(plan), nbuffers, buffers, scratchpad);
    require(deref(step) <= plan->steps.size(), "the plan has no step ", *step);
    run_steps(*plan, buffers, scratchpad, seconds, limit, *step);
  });
}

ps_status_t ps_plan_destroy(ps_plan_t plan) { return destroy(plan); }
