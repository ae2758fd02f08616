// The rules that cut work for threads, at every number of threads.
#include <cmath>

#include "harness.h"
#include "platform/thread_pool.h"

namespace {

// The share of the threads' time that is work, if each takes whole tasks of the largest size.
double use(int threads, int64_t items, int64_t units, int64_t parts) {
  return double(items * units) /
         double(threads * ceil_div(items * parts, threads) * ceil_div(units, parts));
}

}  // namespace

TEST(ranges_cover_their_items_once_and_evenly, 20) {
  const int count = pick(0, one_in(2) ? 300 : 5000), cost = 1 << pick(0, 16);
  for (int threads = 1; threads <= kMaxThreads; ++threads) {
    std::vector<int> visits(count);
    int64_t shortest = count, longest = 0;
    const std::vector<Cut> regions = as_many_cores([&] {
      parallel_ranges(threads, count, cost, [&](Range part, int thread) {
        for (int64_t i = part.begin; i < part.end; ++i) visits[i] += 1 + (thread >= threads);
        shortest = std::min(shortest, part.size()), longest = std::max(longest, part.size());
      });
    });
    CHECK(std::ranges::count(visits, 1) == count && longest - shortest <= 1);
    // Ten microseconds for each thread are plenty, and less than one in all is too little.
    const int64_t elements = int64_t{count} * cost;
    if (threads > 1 && count >= threads && elements >= threads * 65536)
      CHECK(regions.size() == 1 && regions[0].threads == threads);
    if (elements < 4096) CHECK(regions.empty());
  }
}

TEST(parts_are_even_and_no_more_than_needed, 40) {
  const int items = pick(1, 100), units = pick(1, 4000), least = pick(1, std::min(units, 3));
  for (int threads = 2; threads <= kMaxThreads; ++threads) {
    for (int64_t parts :
         {even_parts(threads, items, least, units), few_parts(threads, items, least, units)}) {
      CHECK(parts >= least && parts <= units);
      if (units >= 64 * threads) CHECK(use(threads, items, units, parts) >= 0.85);
    }
    CHECK(few_parts(threads, items, 1, units) * items < threads * kTasksPerThread + items);
  }
  // Twelve heads on 61 threads: 60 tasks, where a multiple of both would be 732.
  CHECK(even_parts(61, 12, 1, 1000) == 5 && few_parts(61, 12, 1, 1000) == 5);
  CHECK(even_parts(1, items, least, units) == least && even_parts(8, 0, least, units) == least);
}

TEST(the_cheapest_grid_is_the_cheapest_of_all, 20) {
  const Grid most{pick(1, 60), pick(1, 60)};
  const int row_cost = pick(0, 9), col_cost = pick(0, 9);
  const auto cost = [&](Grid grid) {
    const int64_t rows = ceil_div(most.rows, grid.rows), cols = ceil_div(most.cols, grid.cols);
    return double(rows * cols + rows * row_cost + cols * col_cost);
  };
  for (int cells = 1; cells <= kMaxThreads; ++cells) {
    const Grid best = cheapest_grid(cells, most, cost);
    CHECK(best.size() <= cells && best.rows <= most.rows && best.cols <= most.cols);
    double least = INFINITY;
    for (int rows = 1; rows <= most.rows; ++rows) {
      for (int cols = 1; cols <= most.cols && rows * cols <= cells; ++cols)
        least = std::min(least, cost({rows, cols}));
    }
    CHECK(cost(best) == least);
  }
}
