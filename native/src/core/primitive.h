// Primitive families, the requests that they take, and their registry.
#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <utility>

#include "core/attributes.h"
#include "kernels/kernels.h"

struct ps_engine {
  int threads;
};

namespace primserve {

struct Family;
struct Operation;

struct Argument {
  int role;
  Desc desc;
  bool is_output = false;
};

// The cache line, and the widest vector.
constexpr int64_t kAlignment = 64;

// Scratch memory is laid out when an operation is planned, and handed to each execution.
struct ScratchLayout {
  // Returns the offset to give to Scratch::scratch.
  template <class T = float>
  int64_t reserve_scratch(int64_t count) {
    return std::exchange(scratch_bytes,
                         scratch_bytes + round_up(count * int64_t{sizeof(T)}, kAlignment));
  }

  int64_t scratch_bytes = 0;
};

struct Scratch {
  template <class T = float>
  T* scratch(int64_t offset) const {
    return reinterpret_cast<T*>(base + offset);
  }

  std::byte* base;
};

// The data of one execution: a pointer to the first element of each argument.
class Args : public Scratch {
 public:
  Args(const std::vector<Argument>& arguments, void* const* data, std::byte* scratch)
      : Scratch{scratch}, arguments_(arguments), data_(data) {}

  // NULL if the primitive has no such argument.
  template <class T = float>
  T* get(int role) const {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (arguments_[i].role == role) return static_cast<T*>(data_[i]);
    }
    return nullptr;
  }

 private:
  const std::vector<Argument>& arguments_;
  void* const* data_;
};

using Runner = std::function<void(const Args&)>;

// What a caller asks for. An implementation works on its own copy, where it resolves the layouts
// that were left as `any` and reserves scratch memory.
class Request : public ScratchLayout {
 public:
  Request(const Family& family, const void* op, ps_engine_t engine, const Attributes* attributes);

  template <class Op>
  Op& op() {
    return *reinterpret_cast<Op*>(op_.data());
  }
  template <class Op>
  const Op& op() const {
    return *reinterpret_cast<const Op*>(op_.data());
  }

  const Family* family;
  ps_engine_t engine;  // only ever handed back to the caller, who may have destroyed it
  int threads;
  Attributes attr;
  std::vector<Desc> sources;                             // of a primitive with any number of them
  std::vector<float> source_scales;                      // of a sum
  std::vector<std::shared_ptr<const Operation>> stages;  // of a chain

 private:
  std::vector<std::byte> op_;
};

// Where an implementation spends its time, which is the code that ps_set_jit_dump writes.
enum MainKernel {
  kElementwise,
  kGemm,
  kInt8Gemm,
  kBlockGemm,
  kInt8BlockGemm,
  kWindow,
  kReduce,
  kTranspose
};

struct Implementation {
  const char* name;
  Runner (*create)(Request&, const Kernels&);  // returns an empty Runner to decline
  MainKernel kernel = kElementwise;
  bool quantizes = false;  // if not, it is never offered a request with quantised arguments
};

constexpr unsigned kScalesAndPostOps = 1, kLiveRows = 2, kRnnQuantization = 4, kQuantization = 8;

// All that the library knows of one kind of primitive.
struct Family {
  ps_primitive_kind_t kind;
  ps_query_t op_query = ps_query_undef;
  size_t op_size;
  // The operation's descriptors whose tensors may be copied to another layout to suit a kernel.
  std::vector<Desc*> (*reorderable)(Request&) = nullptr;
  std::vector<ps_alg_kind_t> algorithms = {};
  std::vector<ps_data_type_t> data_types;
  unsigned attributes = 0;  // those that it takes
                            // Throws unless the operation is consistent.
  void (*check)(const Request&);
  // Inputs, then outputs, in the order that ps_primitive_create takes them.
  std::vector<Argument> (*arguments)(const Request&);
  // The verbose fields from propagation kind to problem.
  std::string (*describe)(const Request&);
  // Best first. Each is offered once for every usable instruction set.
  std::vector<Implementation> implementations;
  // The plain implementation, which takes any layout and is offered last.
  Runner (*reference)(Request&, const Kernels&);
  std::vector<ps_prop_kind_t> prop_kinds = {};  // none if its descriptor has no such field
};

// Defining one of these adds a family to the library.
struct Registration {
  explicit Registration(Family family);
  const Family family;
};

// In the order of their names.
const std::vector<const Family*>& families();
const Family& family_of(ps_primitive_kind_t kind);

// The body of a ps_*_desc_init function: stores the descriptor if it is consistent.
template <class Op>
void init_op(Op* destination, const Op& op) {
  const Family& family = family_of(op.primitive_kind);
  family.check(Request(family, &op, nullptr, nullptr));
  deref(destination) = op;
}

// Family::reorderable, from a list of members.
template <class Op, Desc Op::*... members>
std::vector<Desc*> descs(Request& request) {
  return {&(request.op<Op>().*members)...};
}

// Family::arguments, for a primitive whose src and dst share one descriptor.
template <class Op>
std::vector<Argument> data_arguments(const Request& request) {
  const Desc& data = request.op<Op>().data_desc;
  return {{PS_ARG_SRC, data}, {PS_ARG_DST, data, true}};
}

void check_algorithm(ps_primitive_kind_t kind, ps_alg_kind_t alg);
void check_forward(ps_prop_kind_t prop_kind);

}  // namespace primserve
