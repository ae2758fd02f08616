// What the plans that a thread runs ask of the pool. The scheduler reads the totals, and the
// projection to many cores reads the log of regions. program.h describes both.
#pragma once

#include <vector>

#include "api/program.h"

namespace primserve {

struct ThreadUsage {
  static ThreadUsage& own();

  void add_step(double seconds, int threads) {
    totals.seconds += seconds;
    totals.thread_seconds += seconds * threads;
    if (log) log->insert(log->end(), {0, 1, seconds});
  }

  ps_usage_t totals = {};
  std::vector<double>* log = nullptr;  // while it records
};

}  // namespace primserve
