// Reshapes a program: evaluates its sizes, replays the calls that make its primitives, and plans
// its arena.
#include "api/program.h"

#include "api/functions.h"
#include "api/plan.h"
#include "platform/arena.h"

using namespace primserve;

namespace {

// A slice "to the end" adds INT64_MAX to a size, and only then takes the minimum.
__extension__ using Wide = __int128;

constexpr int64_t kTooWide = INT64_MIN;

[[noreturn]] void too_large() { fail(ps_out_of_memory, "a size is too large"); }

Wide combine(int64_t op, Wide a, Wide b) {
  Wide result;
  switch (op) {
    case ps_size_add:
      if (__builtin_add_overflow(a, b, &result)) too_large();
      return result;
    case ps_size_multiply:
      if (__builtin_mul_overflow(a, b, &result)) too_large();
      return result;
    case ps_size_floor_divide:
      if (b == 0 || b == -1) return combine(ps_size_multiply, a, b);
      return a / b - (a % b != 0 && (a < 0) != (b < 0));
    case ps_size_min: return std::min(a, b);
    case ps_size_max: return std::max(a, b);
    case ps_size_broadcast: return a == 1 ? b : a;
    default: return a == b ? 0 : -1;
  }
}

void evaluate(const ps_program_t& program, const uint64_t* free, int64_t* sizes) {
  std::vector<Wide> wide(program.nsizes);
  for (size_t i = 0; i < program.nsizes; ++i) {
    const auto [op, a, b] = program.sizes[i];
    wide[i] = op == ps_size_free       ? Wide(free[a])
              : op == ps_size_constant ? a
                                       : combine(op, wide[a], wide[b]);
    sizes[i] = wide[i] == int64_t(wide[i]) ? int64_t(wide[i]) : kTooWide;
  }
  for (const int64_t index : std::span(program.conditions, program.nconditions))
    require(wide[index] >= 0, "the sizes do not meet the program's constraints");
}

class Reshaping {
 public:
  Reshaping(const ps_program_t& program, const int64_t* sizes) : program_(program), sizes_(sizes) {}

  int64_t size(int64_t index) const {
    if (sizes_[index] == kTooWide) too_large();
    return sizes_[index];
  }

  bool has_same_sizes(const ps_recipe_t& recipe, const int64_t* others) const {
    return std::all_of(program_.operands + program_.calls[recipe.first_call].first_operand,
                       program_.operands + program_.calls[recipe.end_call - 1].end_operand,
                       [&](ps_operand_t each) {
                         return each.kind != ps_operand_size ||
                                sizes_[each.value] == others[each.value];
                       });
  }

  std::shared_ptr<const Operation> make(const ps_recipe_t& recipe) {
    frame_.assign(recipe.frame_words, 0);
    std::shared_ptr<const Operation> operation;
    const ps_status_t status = guard([&] {
      replay(recipe.first_call, recipe.first_cleanup);
      operation = reinterpret_cast<ps_primitive_t>(frame_[recipe.result])->desc.operation;
    });
    replay(recipe.first_cleanup, recipe.end_call);
    check_status(status);
    return operation;
  }

  Arena arena() const {
    std::vector<Lifetime> lifetimes;
    lifetimes.reserve(program_.nslots);
    for (const ps_slot_t& slot : std::span(program_.slots, program_.nslots))
      lifetimes.push_back({size(slot.size), slot.first_step, slot.last_step});
    return plan_arena(lifetimes);
  }

  std::vector<ps_binding_t> bindings(const Arena& arena) const {
    std::vector<ps_binding_t> placed;
    placed.reserve(program_.nbindings);
    for (auto [binding, offset, slot] : std::span(program_.bindings, program_.nbindings)) {
      const int64_t start = binding.offset + (slot < 0 ? 0 : arena.offsets[slot]);
      if (__builtin_add_overflow(start, size(offset), &binding.offset)) too_large();
      placed.push_back(binding);
    }
    return placed;
  }

 private:
  static void check_status(ps_status_t status) {
    if (status != ps_success) throw Error(status, last_error());
  }

  int64_t word_of(ps_operand_t operand) const {
    switch (operand.kind) {
      case ps_operand_size: return size(operand.value);
      case ps_operand_address: return reinterpret_cast<int64_t>(frame_.data()) + operand.value;
      case ps_operand_word: return frame_[operand.value];
      default: return operand.value;
    }
  }

  void replay(int64_t first, int64_t end) {
    Words words;
    for (const ps_call_t& call : std::span(program_.calls + first, program_.calls + end)) {
      std::transform(program_.operands + call.first_operand, program_.operands + call.end_operand,
                     words.begin(), [&](ps_operand_t each) { return word_of(each); });
      check_status(call_function(call.function, words));
    }
  }

  const ps_program_t& program_;
  const int64_t* sizes_;
  std::vector<int64_t> frame_;
};

}  // namespace

ps_status_t ps_program_reshape(ps_plan_t* plan, const ps_program_t* program, const uint64_t* free,
                               int64_t* sizes, const_ps_plan_t earlier,
                               const int64_t* earlier_sizes, int64_t* failed_step) {
  return guard([&] {
    evaluate(deref(program), free, sizes);
    Reshaping reshaping(*program, sizes);
    ps_plan::Operations steps(program->nsteps);
    for (const ps_recipe_t& recipe : std::span(program->recipes, program->nrecipes)) {
      deref(failed_step) = recipe.step;
      steps[recipe.step] = earlier && reshaping.has_same_sizes(recipe, earlier_sizes)
                               ? earlier->steps[recipe.step].operation
                               : reshaping.make(recipe);
    }
    deref(failed_step) = -1;
    for (size_t i = 0; i < steps.size(); ++i)
      steps[i] = steps[program->recipes[program->steps[i]].step];
    const Arena arena = reshaping.arena();
    sizes[program->nsizes] = arena.bytes;
    publish(plan, ps_plan(std::move(steps), reshaping.bindings(arena)));
  });
}

ps_status_t ps_program_describe_step(ps_primitive_desc_t* primitive_desc, const_ps_plan_t plan,
                                     size_t step) {
  return guard([&] {
    require(step < deref(plan).steps.size(), "the plan has no step ", step);
    publish(primitive_desc, ps_primitive_desc(plan->steps[step].operation));
  });
}
