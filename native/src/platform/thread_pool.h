// The process's one thread pool, which any number of callers share.
#pragma once

#include "core/function_ref.h"
#include "platform/partition.h"

namespace primserve {

// More threads than this would only wait for each other.
constexpr int kMaxThreads = 256;

using Job = FunctionRef<void(int64_t task, int thread)>;

// A parallel region: calls job(task, thread) once for each task, with thread < threads. A thread
// takes neighbouring tasks in rising order, then steals. There may be fewer threads than asked for,
// so no task may wait for another. The job must not throw.
void parallel_for(int threads, int64_t tasks, Job job);

// Calls body(range, thread) on parts of [0, count), whose items each touch `cost` elements.
template <class Body>
void parallel_ranges(int threads, int64_t count, int64_t cost, const Body& body) {
  const Cut cut = cut_range(threads, count, cost);
  parallel_for(cut.threads, cut.tasks, [&body, count, parts = cut.tasks](int64_t part, int thread) {
    body(spread(count, parts, part), thread);
  });
}

}  // namespace primserve
