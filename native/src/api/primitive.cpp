// Primitives, and their execution on memory objects.
#include "api/handles.h"
#include "primitives/verbose.h"
#include "tensor/copy.h"

using namespace primserve;

namespace {

const_ps_primitive_t memory_at(ps_primitive_at_t at) {
  const ps_primitive& source = deref(at.primitive);
  const bool is_memory = !source.desc.operation;
  require(at.output_index < (is_memory ? 1 : source.outputs.size()), "a primitive has no output ",
          at.output_index);
  return is_memory ? &source : source.outputs[at.output_index];
}

// Programs for 0.18 bind a whole memory where a view of it was described, and bind row-major data
// under another rank.
bool stands_for(const Desc& given, const Desc& wanted) {
  if (given.data_type != wanted.data_type || byte_size(given) < byte_size(wanted)) return false;
  if (given.ndims != wanted.ndims) {
    return same_layout(given, row_major_desc(shape(given), given.data_type)) &&
           same_layout(wanted, row_major_desc(shape(wanted), wanted.data_type)) &&
           element_count(given) == element_count(wanted);
  }
  for (int axis = 0; axis < given.ndims; ++axis) {
    if (given.dims[axis] < wanted.dims[axis] || stride(given, axis) != stride(wanted, axis))
      return false;
  }
  return given.format == wanted.format && blocking(given).offset_padding == 0;
}

void check_layout(const Argument& argument, const_ps_primitive_t memory, bool is_bound) {
  require(memory != nullptr, "argument ", argument.role, " is missing");
  const Desc& given = memory_desc_of(&memory->desc);
  if (same_layout(given, argument.desc) || (is_bound && stands_for(given, argument.desc))) return;
  fail(ps_invalid_arguments, "argument ", argument.role, " should be ", argument.desc,
       " in layout ", format_name(argument.desc), ", but is ", given, " in layout ",
       format_name(given));
}

void execute(const Operation& operation, const std::vector<const_ps_primitive_t>& memories,
             const_ps_primitive_t scratchpad) {
  std::vector<void*> data;
  for (const Argument& argument : operation.arguments) {
    const const_ps_primitive_t memory = memories[data.size()];
    void* const handle = handle_of(*memory);
    require(handle || element_count(argument.desc) == 0, "argument ", argument.role,
            " has no data handle");
    data.push_back(handle ? first_element(argument.desc, handle) : nullptr);
  }
  const int64_t needed = operation.scratchpad_size();
  if (scratchpad && needed) {
    require(scratchpad->data && byte_size(memory_desc_of(&scratchpad->desc)) >= needed,
            "the scratchpad needs ", needed, " bytes");
    return operation.execute(data.data(), scratchpad->data);
  }
  const std::unique_ptr<std::byte[]> own(new std::byte[needed]);
  operation.execute(data.data(), own.get());
}

void bind(ps_primitive& primitive, const ps_primitive_at_t* inputs, const_ps_primitive_t* outputs) {
  require(inputs && outputs, "a primitive takes both its inputs and its outputs, or neither");
  for (const Argument& argument : primitive.desc.operation->arguments) {
    if (argument.is_output) {
      check_layout(argument, primitive.outputs.emplace_back(*outputs++), true);
    } else {
      check_layout(argument, memory_at(primitive.inputs.emplace_back(*inputs++)), true);
    }
  }
}

}  // namespace

void* primserve::handle_of(const ps_primitive& memory) {
  return memory.inputs.empty() ? memory.data : handle_of(*memory_at(memory.inputs[0]));
}

const Operation& primserve::operation_of(const_ps_primitive_t primitive) {
  require(deref(primitive).desc.operation != nullptr, "a memory cannot be executed");
  return *primitive->desc.operation;
}

void primserve::execute_bound(const ps_primitive& primitive) {
  if (!primitive.desc.operation) return;
  require(!primitive.outputs.empty(), "the primitive was created without inputs and outputs");
  std::vector<const_ps_primitive_t> memories;
  for (const ps_primitive_at_t& input : primitive.inputs) memories.push_back(memory_at(input));
  memories.insert(memories.end(), primitive.outputs.begin(), primitive.outputs.end());
  execute(operation_of(&primitive), memories, nullptr);
}

void primserve::execute_listed(const ps_primitive& primitive, int count,
                               const ps_exec_arg_t* args) {
  require(count >= 0 && (count == 0 || args), "the argument list is not valid");
  const auto find = [&](int role) {
    const_ps_primitive_t found = nullptr;
    for (int i = 0; i < count; ++i) {
      if (args[i].arg != role || !args[i].memory) continue;
      require(!found, "argument ", role, " is repeated");
      found = args[i].memory;
    }
    return found;
  };
  const Operation& operation = operation_of(&primitive);
  std::vector<const_ps_primitive_t> memories;
  for (const Argument& argument : operation.arguments)
    check_layout(argument, memories.emplace_back(find(argument.role)), false);
  execute(operation, memories, find(PS_ARG_SCRATCHPAD));
}

ps_primitive_at_t ps_primitive_at(const_ps_primitive_t primitive, size_t output_index) {
  return {primitive, output_index};
}

ps_status_t ps_primitive_create(ps_primitive_t* primitive, const_ps_primitive_desc_t primitive_desc,
                                const ps_primitive_at_t* inputs, const_ps_primitive_t* outputs) {
  return guard([&] {
    ps_primitive created{deref(primitive_desc)};
    if (created.desc.operation) {
      const Trace trace(2, "create", *created.desc.operation);
      if (inputs || outputs) bind(created, inputs, outputs);
      dump_kernel(*created.desc.operation);
    } else if (created.desc.kind() == ps_view) {
      const Argument whole{PS_ARG_SRC, created.desc.arguments()[0].memory};
      check_layout(whole, memory_at(created.inputs.emplace_back(deref(inputs))), false);
    }
    publish(primitive, std::move(created));
  });
}

ps_status_t ps_primitive_get_primitive_desc(const_ps_primitive_t primitive,
                                            const_ps_primitive_desc_t* primitive_desc) {
  return guard([&] { deref(primitive_desc) = &deref(primitive).desc; });
}

ps_status_t ps_primitive_get_input_at(const_ps_primitive_t primitive, size_t index,
                                      ps_primitive_at_t* input) {
  return guard([&] {
    require(index < deref(primitive).inputs.size(), "the primitive has no input ", index);
    deref(input) = primitive->inputs[index];
  });
}

ps_status_t ps_primitive_get_output(const_ps_primitive_t primitive, size_t index,
                                    const_ps_primitive_t* output) {
  return guard([&] { deref(output) = memory_at({primitive, index}); });
}

ps_status_t ps_primitive_destroy(ps_primitive_t primitive) { return destroy(primitive); }
