// The process's one thread pool.
#pragma once

#include "core/function_ref.h"
#include "platform/partition.h"

namespace primserve {

// More threads than this would only wait for each other.
constexpr int kMaxThreads = 256;

using Job = FunctionRef<void(int64_t task, int thread)>;

// Calls job(task, thread) once for each task, with thread < threads. A thread takes neighbouring
// tasks in rising order, then steals. The job must not throw.
void parallel_for(int threads, int64_t tasks, Job job);

// Calls body(range, thread) on parts of [0, count), whose items each touch `cost` elements.
template <class Body>
void parallel_ranges(int threads, int64_t count, int64_t cost, const Body& body) {
  threads = threads_for(threads, count * cost);
  const int64_t parts = std::min<int64_t>(count, threads == 1 ? 1 : threads * kTasksPerThread);
  parallel_for(threads, parts,
               [&](int64_t part, int thread) { body(split(count, parts, part), thread); });
}

}  // namespace primserve
