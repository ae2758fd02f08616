// Primitive families, their implementations, and the descriptors that come of choosing one.
#pragma once

#include <cstring>
#include <functional>
#include <memory>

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

// The data of one execution: a pointer to the first element of each argument.
class Args {
 public:
  Args(const std::vector<Argument>& arguments, void* const* data, std::byte* scratch)
      : arguments_(arguments), data_(data), scratch_(scratch) {}

  // NULL if the primitive has no such argument.
  template <class T = float>
  T* get(int role) const {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (arguments_[i].role == role) return static_cast<T*>(data_[i]);
    }
    return nullptr;
  }

  template <class T = float>
  T* scratch(int64_t offset) const {
    return reinterpret_cast<T*>(scratch_ + offset);
  }

 private:
  const std::vector<Argument>& arguments_;
  void* const* data_;
  std::byte* scratch_;
};

using Runner = std::function<void(const Args&)>;

// The cache line, and the widest vector.
constexpr int64_t kAlignment = 64;

// What a caller asks for. An implementation works on its own copy, where it settles the layouts
// that were left as `any` and reserves scratch memory.
class Request {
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

  // Returns the offset to give to Args::scratch.
  template <class T = float>
  int64_t reserve_scratch(int64_t count) {
    const int64_t offset = scratch_bytes;
    scratch_bytes += round_up(count * int64_t{sizeof(T)}, kAlignment);
    return offset;
  }

  const Family* family;
  ps_engine_t engine;  // only ever handed back to the caller, who may have destroyed it
  int threads;
  Attributes attr;
  std::vector<Desc> sources;                             // of a primitive with any number of them
  std::vector<float> source_scales;                      // of a sum
  std::vector<std::shared_ptr<const Operation>> stages;  // of a chain
  int64_t scratch_bytes = 0;

 private:
  std::vector<std::byte> op_;
};

// `create` returns an empty Runner to decline. The one named "ref" is the plain reference; each
// of the others is offered once for every usable instruction set.
struct Implementation {
  const char* name;
  Runner (*create)(Request&, const Kernels&);
  bool quantizes = false;  // if not, it is spared requests with quantised arguments
};

constexpr unsigned kScalesAndPostOps = 1, kLiveRows = 2, kRnnQuantization = 4, kQuantization = 8;

// All that the library knows of one kind of primitive.
struct Family {
  ps_primitive_kind_t kind;
  ps_query_t op_query;
  size_t op_size;
  std::vector<ps_alg_kind_t> algorithms;
  std::vector<ps_data_type_t> data_types;
  unsigned attributes;  // those that it takes
  // Throws unless the operation is consistent.
  void (*check)(const Request&);
  // Inputs, then outputs, in the order that ps_primitive_create takes them.
  std::vector<Argument> (*arguments)(const Request&);
  // The verbose fields from propagation kind to problem.
  std::string (*describe)(const Request&);
  std::vector<Implementation> implementations;  // best first
  std::vector<ps_prop_kind_t> prop_kinds = {};  // none if its descriptor has no such field
};

// Each file in primitives/ defines one of these, which adds its family to the library.
struct Listed {
  explicit Listed(Family family);
  const Family family;
};

// In the order of their names.
const std::vector<const Family*>& families();
const Family& family_of(ps_primitive_kind_t kind);

struct Candidate {
  std::string name;  // such as "gemm:avx2"
  const Implementation* implementation;
  const Kernels* kernels;
};

const std::vector<Candidate>& candidates(const Family& family);

// An operation, with its implementation and layouts fixed.
struct Operation {
  Request asked;
  Request settled;
  size_t candidate;
  Runner run;
  std::vector<Argument> arguments;
  size_t input_count = 0;

  const std::string& implementation() const { return candidates(*asked.family)[candidate].name; }

  // Includes the slack to align a caller's scratchpad.
  int64_t scratchpad_size() const {
    return settled.scratch_bytes ? settled.scratch_bytes + kAlignment : 0;
  }

  // `data` holds a pointer to the first element of each argument.
  void execute(void* const* data, void* scratchpad) const;
};

// The first candidate from `first` on that accepts the request, or NULL.
std::shared_ptr<const Operation> choose(const Request& request, size_t first);

// Checks the request, and returns its best implementation.
std::shared_ptr<const Operation> choose_best(const Request& request);

// The body of a ps_*_desc_init function: stores the descriptor if it is consistent.
template <class Op>
void init_op(Op* destination, const Op& op) {
  const Family& family = family_of(op.primitive_kind);
  family.check(Request(family, &op, nullptr, nullptr));
  deref(destination) = op;
}

// Family::arguments, for a primitive whose src and dst share one descriptor.
template <class Op>
std::vector<Argument> data_arguments(const Request& request) {
  const Desc& data = request.op<Op>().data_desc;
  return {{PS_ARG_SRC, data}, {PS_ARG_DST, data, true}};
}

void check_algorithm(ps_primitive_kind_t kind, ps_alg_kind_t alg);
void check_forward(ps_prop_kind_t prop_kind);

inline bool all_f32(std::initializer_list<const Desc*> descs) {
  return std::ranges::all_of(descs, [](auto* d) { return !present(*d) || d->data_type == ps_f32; });
}

}  // namespace primserve
