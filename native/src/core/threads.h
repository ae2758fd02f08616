// The process's one thread pool.
#pragma once

#include "core/range.h"

namespace primserve {

// More threads than this would only wait for each other.
constexpr int kMaxThreads = 256;

struct Job {
  const void* context;
  void (*run)(const void* context, int64_t task, int thread);
};

void run_tasks(int threads, int64_t tasks, Job job);

// Calls body(task, thread) once for each task, with thread < threads. A thread takes neighbouring
// tasks in rising order, then steals. The body must not throw.
template <class Body>
void parallel_for(int threads, int64_t tasks, const Body& body) {
  run_tasks(threads, tasks, {&body, [](const void* context, int64_t task, int thread) {
                               (*static_cast<const Body*>(context))(task, thread);
                             }});
}

// How many of `threads` are worth calling on for work that touches this many elements.
inline int threads_for(int threads, int64_t elements) {
  // About 3 microseconds of work, which is several times the cost of handing it over.
  constexpr int64_t kElementsPerThread = 8192;
  return int(std::clamp<int64_t>(elements / kElementsPerThread, 1, threads));
}

// The same for multiply-adds, eight of which take as long as moving one element.
inline int threads_for_products(int threads, double products) {
  return threads_for(threads, int64_t(std::min(products / 8, 0x1p50)));
}

// Enough tasks for stealing to even out a late or slow thread.
constexpr int kTasksPerThread = 8;

// Calls body(range, thread) on parts of [0, count), whose items each touch `cost` elements.
template <class Body>
void parallel_ranges(int threads, int64_t count, int64_t cost, const Body& body) {
  threads = threads_for(threads, count * cost);
  const int64_t parts = std::min<int64_t>(count, threads == 1 ? 1 : threads * kTasksPerThread);
  parallel_for(threads, parts,
               [&](int64_t part, int thread) { body(split(count, parts, part), thread); });
}

}  // namespace primserve
