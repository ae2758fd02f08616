// Creating primitive descriptors, and walking the implementations.
#include <climits>

#include "api/handles.h"
#include "primitives/private_descs.h"
#include "tensor/formats.h"

using namespace primserve;

struct ps_primitive_desc_iterator {
  std::shared_ptr<const Operation> current;  // NULL past the end
};

ps_primitive_desc::ps_primitive_desc(std::shared_ptr<const Operation> chosen)
    : engine(chosen->asked.engine),
      threads(chosen->asked.threads),
      operation(std::move(chosen)),
      lent(std::make_shared<Lent>()) {}

const std::vector<ps_primitive_desc>& ps_primitive_desc::arguments() const {
  const auto make = [this] {
    std::vector<ps_primitive_desc> arguments;
    arguments.reserve(operation->arguments.size() + 1);
    const std::vector<Argument> asked = operation->asked.family->arguments(operation->asked);
    for (const auto& [role, desc, is_output] : operation->arguments) {
      // Programs for 0.18 make more descriptors from the format that was chosen.
      const auto found = std::ranges::find(asked, role, &Argument::role);
      const bool was_chosen = found != asked.end() && desc.format == ps_blocked &&
                              (found->desc.format == ps_any || !present(found->desc));
      const ps_query_t group = group_of({role, desc, is_output});
      const bool is_weights = group == ps_query_weights_pd || group == ps_query_diff_weights_pd;
      arguments.push_back(
          beside(was_chosen ? with_name(desc, is_weights, kind() == ps_rnn) : desc));
    }
    // Programs for 0.18 take it for granted that an LRN in training offers a workspace.
    if (kind() == ps_lrn && operation->asked.op<ps_lrn_desc_t>().prop_kind != ps_forward_inference)
      arguments.push_back(beside(named_desc({1}, ps_f32, ps_x)));
    lent->arguments = std::move(arguments);
  };
  if (operation) std::call_once(lent->made, make);
  return lent->arguments;
}

namespace {

std::shared_ptr<const Operation> best_for(const_ps_op_desc_t op_desc,
                                          const_ps_primitive_attr_t attr, ps_engine_t engine) {
  const Family& family = family_of(deref(static_cast<const ps_primitive_kind_t*>(op_desc)));
  require(family.op_query != ps_query_undef, ps_prim_kind2str(family.kind),
          " has no operation descriptor");
  return choose_best(Request(family, op_desc, &deref(engine), attr));
}

// The engine may be gone by now, so the descriptor has kept its number of threads.
Request on_engine_of(const ps_primitive_desc& desc, Request request) {
  request.engine = desc.engine;
  request.threads = desc.threads;
  return request;
}

Request join_request(ps_primitive_kind_t kind, const JoinDesc& op, int n,
                     const_ps_primitive_desc_t* inputs) {
  constexpr int kMost = PS_ARG_POST_OP_SRC - PS_ARG_MULTIPLE_SRC;
  require(n > 0 && n <= kMost && inputs, ps_prim_kind2str(kind), " takes 1 to ", kMost, " inputs");
  Request request(family_of(kind), &op, nullptr, nullptr);
  for (int i = 0; i < n; ++i) request.sources.push_back(memory_desc_of(inputs[i]));
  return on_engine_of(*inputs[0], std::move(request));
}

}  // namespace

ps_status_t ps_primitive_desc_iterator_create(ps_primitive_desc_iterator_t* iterator,
                                              const_ps_op_desc_t op_desc, ps_engine_t engine,
                                              const_ps_primitive_desc_t hint) {
  return ps_primitive_desc_iterator_create_v2(iterator, op_desc, nullptr, engine, hint);
}

ps_status_t ps_primitive_desc_iterator_create_v2(ps_primitive_desc_iterator_t* iterator,
                                                 const_ps_op_desc_t op_desc,
                                                 const_ps_primitive_attr_t attr, ps_engine_t engine,
                                                 const_ps_primitive_desc_t) {
  return guard([&] { publish(iterator, {best_for(op_desc, attr, engine)}); });
}

ps_status_t ps_primitive_desc_iterator_create_from(ps_primitive_desc_iterator_t* iterator,
                                                   const_ps_primitive_desc_t primitive_desc) {
  return guard([&] {
    require(deref(primitive_desc).operation != nullptr, "a memory has no implementations");
    publish(iterator, {primitive_desc->operation});
  });
}

ps_status_t ps_primitive_desc_iterator_next(ps_primitive_desc_iterator_t iterator) {
  return guard([&] {
    auto& current = deref(iterator).current;
    if (current) current = choose(current->asked, current->candidate + 1);
    if (!current) fail(ps_iterator_ends, "there are no more implementations");
  });
}

ps_primitive_desc_t ps_primitive_desc_iterator_fetch(const_ps_primitive_desc_iterator_t iterator) {
  ps_primitive_desc_t copy = nullptr;
  guard([&] {
    if (deref(iterator).current) copy = new ps_primitive_desc(iterator->current);
  });
  return copy;
}

ps_status_t ps_primitive_desc_iterator_destroy(ps_primitive_desc_iterator_t iterator) {
  return destroy(iterator);
}

ps_status_t ps_primitive_desc_create(ps_primitive_desc_t* primitive_desc,
                                     const_ps_op_desc_t op_desc, ps_engine_t engine,
                                     const_ps_primitive_desc_t hint) {
  return ps_primitive_desc_create_v2(primitive_desc, op_desc, nullptr, engine, hint);
}

ps_status_t ps_primitive_desc_create_v2(ps_primitive_desc_t* primitive_desc,
                                        const_ps_op_desc_t op_desc, const_ps_primitive_attr_t attr,
                                        ps_engine_t engine, const_ps_primitive_desc_t) {
  return guard(
      [&] { publish(primitive_desc, ps_primitive_desc(best_for(op_desc, attr, engine))); });
}

ps_status_t ps_reorder_primitive_desc_create(ps_primitive_desc_t* reorder_primitive_desc,
                                             const_ps_primitive_desc_t input,
                                             const_ps_primitive_desc_t output) {
  return ps_reorder_primitive_desc_create_v2(reorder_primitive_desc, input, output, nullptr);
}

ps_status_t ps_reorder_primitive_desc_create_v2(ps_primitive_desc_t* reorder_primitive_desc,
                                                const_ps_primitive_desc_t input,
                                                const_ps_primitive_desc_t output,
                                                const_ps_primitive_attr_t attr) {
  return guard([&] {
    const ReorderDesc op{memory_desc_of(input), memory_desc_of(output)};
    const Request request = on_engine_of(*input, {family_of(ps_reorder), &op, nullptr, attr});
    publish(reorder_primitive_desc, ps_primitive_desc(choose_best(request)));
  });
}

ps_status_t ps_concat_primitive_desc_create(ps_primitive_desc_t* concat_primitive_desc,
                                            const ps_memory_desc_t* output_desc, int n,
                                            int concat_dimension,
                                            const_ps_primitive_desc_t* input_pds) {
  return guard([&] {
    const Request request =
        join_request(ps_concat, {optional(output_desc), concat_dimension}, n, input_pds);
    publish(concat_primitive_desc, ps_primitive_desc(choose_best(request)));
  });
}

ps_status_t ps_sum_primitive_desc_create(ps_primitive_desc_t* sum_primitive_desc,
                                         const ps_memory_desc_t* output_desc, int n,
                                         const float* scales,
                                         const_ps_primitive_desc_t* input_pds) {
  return guard([&] {
    Request request = join_request(ps_sum, {optional(output_desc), 0}, n, input_pds);
    request.source_scales.assign(&deref(scales), &deref(scales) + n);
    publish(sum_primitive_desc, ps_primitive_desc(choose_best(request)));
  });
}

ps_status_t ps_chain_primitive_desc_create(ps_primitive_desc_t* chain_primitive_desc, int n,
                                           const_ps_primitive_desc_t* stages) {
  return guard([&] {
    require(n > 0 && n <= INT_MAX / PS_ARG_STAGE && stages, "a chain needs at least one stage");
    Request request(family_of(ps_chain), &family_of(ps_chain).kind, nullptr, nullptr);
    for (int i = 0; i < n; ++i) {
      require(deref(stages[i]).operation != nullptr, "stage ", i, " is a memory");
      request.stages.push_back(stages[i]->operation);
    }
    publish(chain_primitive_desc,
            ps_primitive_desc(choose_best(on_engine_of(*stages[0], request))));
  });
}

ps_status_t ps_primitive_desc_clone(ps_primitive_desc_t* primitive_desc,
                                    const_ps_primitive_desc_t existing_primitive_desc) {
  return guard([&] { publish(primitive_desc, deref(existing_primitive_desc)); });
}

ps_status_t ps_primitive_desc_destroy(ps_primitive_desc_t primitive_desc) {
  return destroy(primitive_desc);
}
