// How work is cut for threads. These are pure functions of its size and the number of threads.
#pragma once

#include <numeric>

#include "core/range.h"

namespace primserve {

// Enough tasks for stealing to even out a late or slow thread.
constexpr int kTasksPerThread = 8;

// How many of `threads` are worth waking for work that touches this many elements.
inline int threads_for(int threads, int64_t elements) {
  // About 3 microseconds of work, which is several times the cost of handing it over.
  constexpr int64_t kElementsPerThread = 8192;
  return int(std::clamp<int64_t>(elements / kElementsPerThread, 1, threads));
}

// The same for multiply-adds, eight of which take as long as moving one element.
inline int threads_for_macs(int threads, double macs) {
  return threads_for(threads, int64_t(std::min(macs / 8, 0x1p50)));
}

// The fewest parts to cut each of `items` into, from `least` to `most`, so that all threads get the
// same number of tasks, and at least `per_thread`.
inline int64_t even_parts(int threads, int64_t items, int64_t least, int64_t most,
                          int per_thread = 1) {
  if (threads == 1 || items == 0) return least;
  const int64_t enough = std::max(least, ceil_div(threads * per_thread, items));
  return std::max(least, std::min(most, round_up(enough, threads / std::gcd(items, threads))));
}

// As even_parts, where each part repeats some work: it stops once stealing can even out the tasks.
inline int64_t few_parts(int threads, int64_t items, int64_t least, int64_t most) {
  return even_parts(
      threads, items, least,
      std::min(most, ceil_div(threads * kTasksPerThread, std::max<int64_t>(items, 1))));
}

}  // namespace primserve
