// What the pool keeps for a run, which is a series of parallel regions on one thread.
#pragma once

#include "platform/leases.h"

namespace primserve {

class Pool;

// While one of these lives, its thread's regions keep the same workers in the same order, so each
// finds its part of the last result in its own cache. It leases them when a region first asks.
class Team {
 public:
  Team();
  ~Team();
  Team(const Team&) = delete;

  // The most threads that a region has asked for since the last call.
  int take_width();

 private:
  friend void parallel_for(int threads, int64_t tasks, Job job);
  void run(int threads, int64_t tasks, Job job);

  Lease lease_;
  Pool* pool_ = nullptr;
  Team* outer_;
  int width_ = 1;
};

// How many of `threads` the pool could ever run at once, for work that is cut as it runs.
int runnable_threads(int threads);

// Receives the calling thread's regions of several threads, in place of the pool, until it is set
// back to NULL. That shows how work is cut for more cores than the machine has.
using RegionRunner = FunctionRef<void(int threads, int64_t tasks, Job job)>;
void divert_regions(const RegionRunner* runner);

// Replaces the process's pool by one for these CPUs, so that tests can have more workers than the
// machine has cores. No region may be running.
void assume_cpus(std::span<const Cpu> cpus);

}  // namespace primserve
