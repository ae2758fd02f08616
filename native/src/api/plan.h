// What stands behind the handle of a plan.
#pragma once

#include <map>
#include <span>

#include "api/handles.h"

struct ps_plan {
  using Operations = std::vector<std::shared_ptr<const primserve::Operation>>;

  struct Place {
    int64_t buffer = -1;
    int64_t offset = 0;
  };
  struct Step {
    std::shared_ptr<const primserve::Operation> operation;
    size_t first_place;
  };

  // Throws unless each argument of each step has one binding.
  ps_plan(Operations operations, std::span<const ps_binding_t> bindings);

  std::span<const Place> places_of(const Step& step) const {
    return {places.data() + step.first_place, step.operation->arguments.size()};
  }

  // The scratchpad begins with the current step's argument pointers, then alignment slack.
  size_t pointer_bytes() const { return (most_arguments + 1) * sizeof(void*); }

  std::vector<Step> steps;
  std::vector<Place> places;               // one for each argument of each step
  std::map<size_t, int64_t> buffer_bytes;  // by the index of each buffer that has a binding
  size_t most_arguments = 0;
  int64_t scratch_bytes = 0;
};
