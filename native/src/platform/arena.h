// Lets tensors share one block of memory when their lifetimes do not overlap.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace primserve {

struct Lifetime {
  int64_t bytes;
  int64_t first_step, last_step;
};

struct Arena {
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

// The lifetimes are in the order of their first steps. Each tensor takes the lowest gap that fits,
// so the same addresses are reused and stay cached.
Arena plan_arena(std::span<const Lifetime> lifetimes);

}  // namespace primserve
