// What stands behind the handles of primitive descriptors, primitives and streams.
#pragma once

#include <mutex>

#include "primitives/selection.h"

// Describes a memory, a view, or an operation.
struct ps_primitive_desc {
  explicit ps_primitive_desc(std::shared_ptr<const primserve::Operation> operation);
  ps_primitive_desc(const ps_memory_desc_t& memory, ps_engine_t engine, int threads)
      : engine(engine), threads(threads), memory(memory) {}

  // A memory on the same engine.
  ps_primitive_desc beside(const ps_memory_desc_t& desc) const { return {desc, engine, threads}; }

  ps_primitive_kind_t kind() const {
    return operation ? operation->asked.family->kind : lent ? ps_view : ps_memory;
  }

  // For queries to lend out: one for each of the operation's arguments, and then any workspace
  // that is only offered. Of a view: the whole memory, and the window.
  const std::vector<ps_primitive_desc>& arguments() const;

  // An operation's are made on first use, since a program never asks for them.
  struct Lent {
    std::once_flag made;
    std::vector<ps_primitive_desc> arguments;
  };

  ps_engine_t engine;
  int threads;
  ps_memory_desc_t memory = {};
  std::shared_ptr<const primserve::Operation> operation;
  std::shared_ptr<Lent> lent;  // NULL for a memory
};

struct ps_primitive {
  ps_primitive_desc desc;
  void* data = nullptr;  // of a memory
  // Bound at creation, for streams. A view's one input is its memory.
  std::vector<ps_primitive_at_t> inputs = {};
  std::vector<const_ps_primitive_t> outputs = {};
};

namespace primserve {

const Desc& memory_desc_of(const_ps_primitive_desc_t primitive_desc);
const Operation& operation_of(const_ps_primitive_t primitive);

// The query that an argument answers, besides input_pd or output_pd.
ps_query_t group_of(const Argument& argument);

// The data handle of a memory, or of the memory behind a view.
void* handle_of(const ps_primitive& memory);

// Writes the machine code of the operation's main kernel to a file, if dumps are on.
void dump_kernel(const Operation& operation);

// Runs a primitive on the memories that were bound at its creation.
void execute_bound(const ps_primitive& primitive);

// Runs a primitive on an argument list.
void execute_listed(const ps_primitive& primitive, int count, const ps_exec_arg_t* args);

template <class Handle>
ps_status_t destroy(Handle* handle) {
  delete handle;
  return ps_success;
}

// Stores a new object in a caller's handle.
template <class Handle>
void publish(Handle** handle, Handle object) {
  Handle*& slot = deref(handle);
  slot = new Handle(std::move(object));
}

}  // namespace primserve
