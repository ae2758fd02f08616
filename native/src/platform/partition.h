// How work is cut for threads. These are pure functions of its size and the number of threads.
#pragma once

#include <numeric>

#include "core/function_ref.h"
#include "core/range.h"

namespace primserve {

// Enough tasks for stealing to even out a late or slow thread.
constexpr int kTasksPerThread = 8;

// Like split, but the larger parts lie among the others, so that they do not all go to one thread.
inline Range spread(int64_t total, int64_t parts, int64_t index) {
  const int64_t size = total / parts, rest = total % parts;
  return {index * size + index * rest / parts, (index + 1) * size + (index + 1) * rest / parts};
}

// How many of `threads` are worth waking for work that touches this many elements.
int threads_for(int threads, int64_t elements);
// The same for multiply-adds.
int threads_for_macs(int threads, double macs);

struct Cut {
  int threads;
  int64_t tasks;
};

// For `count` items that each touch `cost` elements, and may be cut anywhere.
Cut cut_range(int threads, int64_t count, int64_t cost);

// The parts to cut each of `items` into, where an item has `units` that cannot be cut. They are at
// least `least`, and otherwise the fewest that give each thread `per_thread` tasks and about the
// same number of units.
int64_t even_parts(int threads, int64_t items, int64_t least, int64_t units, int per_thread = 1);

// As even_parts, where each part repeats some work: it stops once stealing can even out the tasks.
int64_t few_parts(int threads, int64_t items, int64_t least, int64_t units);

struct Grid {
  int64_t rows, cols;
  int64_t size() const { return rows * cols; }
};

// Of the grids within `most` that have no more than `cells`, the one whose largest cell costs
// least. A further row or column must never make a cell cost more.
Grid cheapest_grid(int64_t cells, Grid most, FunctionRef<double(Grid)> cost);

}  // namespace primserve
