// Questions to a primitive descriptor.
#include "api/handles.h"

using namespace primserve;

ps_query_t primserve::group_of(const Argument& argument) {
  switch (argument.role) {
    case PS_ARG_WEIGHTS:
    case PS_ARG_WEIGHTS_ITER:
    case PS_ARG_BIAS:
    case PS_ARG_SCALE:
    case PS_ARG_SHIFT: return ps_query_weights_pd;
    case PS_ARG_DST:
    case PS_ARG_DST_ITER: return ps_query_dst_pd;
    case PS_ARG_DIFF_SRC:
    case PS_ARG_DIFF_SRC_ITER: return ps_query_diff_src_pd;
    case PS_ARG_DIFF_DST:
    case PS_ARG_DIFF_DST_ITER: return ps_query_diff_dst_pd;
    case PS_ARG_DIFF_WEIGHTS:
    case PS_ARG_DIFF_WEIGHTS_ITER:
    case PS_ARG_DIFF_BIAS:
    case PS_ARG_DIFF_SCALE:
    case PS_ARG_DIFF_SHIFT: return ps_query_diff_weights_pd;
    case PS_ARG_WORKSPACE: return ps_query_workspace_pd;
    default: return argument.is_output ? ps_query_dst_pd : ps_query_src_pd;
  }
}

namespace {

const_ps_primitive_desc_t find_argument(const ps_primitive_desc& desc, ps_query_t what, int index) {
  const bool is_view = desc.kind() == ps_view;
  if (!desc.operation && index == 0) {
    if (what == ps_query_output_pd || what == ps_query_dst_pd)
      return is_view ? &desc.arguments()[1] : &desc;
    if (is_view && (what == ps_query_input_pd || what == ps_query_src_pd))
      return &desc.arguments()[0];
  }
  const size_t count = desc.operation ? desc.operation->arguments.size() : 0;
  int seen = 0;
  for (size_t i = 0; i < count; ++i) {
    const Argument& argument = desc.operation->arguments[i];
    const ps_query_t direction = argument.is_output ? ps_query_output_pd : ps_query_input_pd;
    const bool found = what == ps_query_exec_arg_pd
                           ? argument.role == index
                           : (what == direction || what == group_of(argument)) && seen++ == index;
    if (found) return &desc.arguments()[i];
  }
  if (what == ps_query_workspace_pd && index == 0 && count && desc.arguments().size() > count)
    return &desc.arguments().back();
  fail(ps_not_required, "the primitive has no such tensor");
}

template <class T>
void answer(void* result, T value) {
  std::memcpy(result, &value, sizeof value);
}

void query(const ps_primitive_desc& desc, ps_query_t what, int index, void* result) {
  require(result != nullptr, "a query needs a place for its result");
  const Operation* op = desc.operation.get();
  switch (what) {
    case ps_query_engine: return answer(result, desc.engine);
    case ps_query_primitive_kind: return answer(result, desc.kind());
    case ps_query_num_of_inputs_s32:
      return answer<int>(result, op ? op->input_count : desc.kind() == ps_view);
    case ps_query_num_of_outputs_s32:
      return answer<int>(result, op ? op->arguments.size() - op->input_count : 0);
    case ps_query_memory_consumption_s64:
      return answer<ptrdiff_t>(result, op ? op->scratchpad_size() : 0);
    case ps_query_impl_info_str:
      return answer(result, op ? op->implementation().c_str() : ps_prim_kind2str(desc.kind()));
    case ps_query_memory_d: return answer(result, &memory_desc_of(&desc));
    default: break;
  }
  if ((what > ps_query_some_pd && what <= ps_query_workspace_pd) || what == ps_query_exec_arg_pd)
    return answer(result, find_argument(desc, what, index));
  const ps_query_t own = op ? op->asked.family->op_query : ps_query_undef;
  if (own != ps_query_undef && (what == own || what == ps_query_op_d)) {
    return answer(result, &op->resolved.op<std::byte>());
  }
  fail(ps_unimplemented, ps_prim_kind2str(desc.kind()), " does not answer query ", int(what));
}

}  // namespace

ps_status_t ps_primitive_desc_query(const_ps_primitive_desc_t primitive_desc, ps_query_t what,
                                    int index, void* result) {
  return guard([&] { query(deref(primitive_desc), what, index, result); });
}

const ps_memory_desc_t* ps_primitive_desc_query_memory_d(const_ps_primitive_desc_t primitive_desc) {
  const ps_memory_desc_t* result = nullptr;
  ps_primitive_desc_query(primitive_desc, ps_query_memory_d, 0, &result);
  return result;
}

const_ps_primitive_desc_t ps_primitive_desc_query_pd(const_ps_primitive_desc_t primitive_desc,
                                                     ps_query_t what, int index) {
  const_ps_primitive_desc_t result = nullptr;
  if (what > ps_query_some_pd) ps_primitive_desc_query(primitive_desc, what, index, &result);
  return result;
}

int ps_primitive_desc_query_s32(const_ps_primitive_desc_t primitive_desc, ps_query_t what,
                                int index) {
  int result = 0;
  if (what == ps_query_num_of_inputs_s32 || what == ps_query_num_of_outputs_s32) {
    ps_primitive_desc_query(primitive_desc, what, index, &result);
  }
  return result;
}

ps_status_t ps_primitive_desc_get_attr(const_ps_primitive_desc_t primitive_desc,
                                       const_ps_primitive_attr_t* attr) {
  return guard([&] {
    static const Attributes defaults;
    const auto& operation = deref(primitive_desc).operation;
    deref(attr) = operation ? &operation->asked.attr : &defaults;
  });
}
