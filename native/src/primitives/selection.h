// Chooses an implementation for a request.
#pragma once

#include "core/primitive.h"
#include "tensor/descriptor.h"

namespace primserve {

struct Candidate {
  std::string name;  // such as "gemm:avx2"
  Implementation implementation;
  const Kernels* kernels;
  bool is_reference = false;
};

const std::vector<Candidate>& candidates(const Family& family);

// An operation, with its implementation and layouts fixed.
struct Operation {
  Request asked;
  Request resolved;
  size_t candidate;
  Runner run;
  std::vector<Argument> arguments;
  size_t input_count = 0;

  const Candidate& chosen() const { return candidates(*asked.family)[candidate]; }
  const std::string& implementation() const { return chosen().name; }

  // Includes the slack to align a caller's scratchpad.
  int64_t scratchpad_size() const {
    return resolved.scratch_bytes ? resolved.scratch_bytes + kAlignment : 0;
  }

  // `data` holds a pointer to the first element of each argument.
  void execute(void* const* data, void* scratchpad) const;
};

// The first candidate from `first` on that accepts the request, or NULL.
std::shared_ptr<const Operation> choose(const Request& request, size_t first);

// Checks the request, and returns its best implementation.
std::shared_ptr<const Operation> choose_best(const Request& request);

// The present arguments, inputs first.
std::vector<Argument> list_arguments(const Request& request);

// NULL if the candidate declines.
std::shared_ptr<const Operation> try_candidate(const Request& request, size_t index);

// Serves layouts that every fast implementation declines, by copying them through the scratchpad.
extern const Implementation kReordered;

}  // namespace primserve
