// A stress test of the thread pool, for ThreadSanitizer. Tasks and their callers share only plain
// memory, so a missing happens-before edge in the pool shows as a data race.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <future>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "platform/thread_pool.h"

namespace {

using primserve::parallel_for;

constexpr int kMostThreads = 6;
constexpr int kJobsPerCaller = 1500;
// Longer than the pool's threads spin, so that they fall asleep and must be woken.
constexpr auto kPause = std::chrono::milliseconds(1);

// Whether each task ran once, saw what the caller wrote, and had its thread's slot to itself.
bool job_is_right(int threads, int tasks, int slow_task, bool nested) {
  std::vector<int> input(tasks), output(tasks), runs_by_thread(threads);
  std::iota(input.begin(), input.end(), 1);
  parallel_for(threads, tasks, [&](int64_t task, int thread) {
    if (task == slow_task) std::this_thread::sleep_for(kPause);
    ++runs_by_thread.at(thread);
    if (!nested || job_is_right(2, 3, -1, false)) output[task] += input[task];
  });
  return output == input && std::reduce(runs_by_thread.begin(), runs_by_thread.end()) == tasks;
}

bool jobs_are_right(unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](int limit) { return int(random() % unsigned(limit)); };
  for (int job = 0; job < kJobsPerCaller; ++job) {
    if (below(20) == 0) std::this_thread::sleep_for(kPause);
    const int threads = 1 + below(kMostThreads), tasks = below(64);
    const int slow_task = below(4) == 0 ? below(64) : -1;
    if (!job_is_right(threads, tasks, slow_task, below(10) == 0)) return false;
  }
  return true;
}

bool callers_are_right(int count) {
  std::vector<std::future<bool>> callers;
  for (int seed = 0; seed < count; ++seed) {
    callers.push_back(std::async(std::launch::async, jobs_are_right, seed));
  }
  return std::ranges::all_of(callers, &std::future<bool>::get);
}

}  // namespace

int main() {
  int passed = 0, failed = 0;
  // Several callers come first, so that they also race to start the workers.
  for (int callers : {4, 2, 1}) ++(callers_are_right(callers) ? passed : failed);
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed;
}
