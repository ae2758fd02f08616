// A stress test of the thread pool, for ThreadSanitizer. Tasks and their callers share only plain
// memory, so a missing happens-before edge in the pool shows as a data race.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <future>
#include <latch>
#include <numeric>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "platform/team.h"

namespace {

using namespace primserve;

// Enough for workers to wake other workers. A job may ask for more.
constexpr int kCpus = 12;
constexpr int kJobsPerCaller = 500;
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
  std::optional<Team> team;
  for (int job = 0; job < kJobsPerCaller; ++job) {
    if (below(8) == 0) team.reset();
    if (!team && below(2) == 0) team.emplace();
    if (below(20) == 0) std::this_thread::sleep_for(kPause);
    const int threads = 1 + below(below(4) == 0 ? kCpus + 2 : 4), tasks = below(64);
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

// Each task waits for all the others, so this ends only if every run gets all its threads at once,
// and every sleeper is woken.
void run_side_by_side(const std::vector<int>& runs) {
  std::this_thread::sleep_for(10 * kPause);
  std::latch all(std::reduce(runs.begin(), runs.end()));
  std::vector<std::jthread> callers;
  for (int threads : runs) {
    callers.emplace_back([&all, threads] {
      parallel_for(threads, threads, [&](int64_t, int) { all.arrive_and_wait(); });
    });
  }
}

}  // namespace

int main() {
  std::vector<Cpu> cpus;
  for (int id = 0; id < kCpus; ++id) cpus.push_back({id, id, id / 4 * 4, 0});
  assume_cpus(cpus);
  alarm(300);  // a lost wake-up would otherwise hang
  int passed = 0, failed = 0;
  // Several callers come first, so that they also race to start the workers.
  for (int callers : {4, 2, 1}) ++(callers_are_right(callers) ? passed : failed);
  for (const std::vector<int>& runs : {std::vector{kCpus}, {10, 2}, {4, 4, 4}}) {
    run_side_by_side(runs);
    ++passed;
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed;
}
