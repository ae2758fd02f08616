// The steps of choosing an implementation, for those that wrap another.
#pragma once

#include "core/primitive.h"

namespace primserve {

// The present arguments, inputs first.
std::vector<Argument> list_arguments(const Request& request);

// NULL if the candidate declines.
std::shared_ptr<const Operation> try_candidate(const Request& request, size_t index);

// Serves layouts that every fast implementation declines, by copying them through the scratchpad.
extern const Implementation kReordered;

}  // namespace primserve
