#include "platform/partition.h"

#include <cmath>

namespace primserve {
namespace {

// About three microseconds of work, which is several times the cost of a region.
constexpr int64_t kElementsToShare = 16384;
// Each further thread makes a region last longer by the time of this many elements, 50 ns.
constexpr double kElementsPerThread = 256;
// A smaller task would spend a tenth of its time on being taken and on finding its place.
constexpr int64_t kElementsPerTask = 4096;
// As many multiply-adds take as long as moving one element.
constexpr int kMacsPerElement = 8;
// Threads that are busy for this much of a region are not worth cutting finer for.
constexpr double kEvenEnough = 0.94;

// The first number of parts from `first` to `last` that is even enough, or else the most even.
int64_t most_even(int threads, int64_t items, int64_t units, int64_t first, int64_t last) {
  int64_t best = first;
  double best_use = 0;
  for (int64_t parts = first; parts <= last && best_use < kEvenEnough; ++parts) {
    const double longest =
        double(ceil_div(items * parts, threads)) * double(ceil_div(units, parts));
    const double use = double(items) * double(units) / (threads * longest);
    if (use > best_use) best = parts, best_use = use;
  }
  return best;
}

}  // namespace

int threads_for(int threads, int64_t elements) {
  if (elements < kElementsToShare) return 1;
  // This minimises elements / threads + kElementsPerThread * threads.
  return int(std::min<double>(threads, std::sqrt(double(elements) / kElementsPerThread)));
}

int threads_for_macs(int threads, double macs) {
  return threads_for(threads, int64_t(std::min(macs / kMacsPerElement, 0x1p50)));
}

Cut cut_range(int threads, int64_t count, int64_t cost) {
  const int64_t elements = int64_t(std::min(double(count) * double(cost), 0x1p50));
  threads = threads_for(threads, elements);
  if (threads == 1) return {1, std::min<int64_t>(count, 1)};
  const int64_t each =
      std::clamp<int64_t>(elements / kElementsPerTask / threads, 1, kTasksPerThread);
  return {threads, std::min(count, threads * each)};
}

int64_t even_parts(int threads, int64_t items, int64_t least, int64_t units, int per_thread) {
  if (threads == 1 || items == 0 || units <= least) return least;
  // Fewer parts than threads can do if they are nearly as many, or if no more would end sooner.
  const int64_t enough =
      std::clamp(threads * per_thread / items, std::max<int64_t>(least, 1), units);
  return most_even(threads, items, units, enough, std::min(units, enough + threads - 1));
}

int64_t few_parts(int threads, int64_t items, int64_t least, int64_t units) {
  if (threads == 1 || items == 0 || units <= least) return least;
  return most_even(threads, items, units, std::max<int64_t>(least, 1),
                   std::min(units, ceil_div(threads * kTasksPerThread, items)));
}

Grid cheapest_grid(int64_t cells, Grid most, FunctionRef<double(Grid)> cost) {
  Grid best{1, 1};
  double least = 0;
  // Only the grids to which no row and no column can be added, about 2 sqrt(cells) of them.
  for (int64_t rows = 1; rows <= std::min(cells, most.rows); ++rows) {
    const int64_t cols = std::min(cells / rows, most.cols);
    const bool is_first = rows == 1;
    rows = std::min(cells / cols, most.rows);
    if (const double own = cost({rows, cols}); is_first || own < least)
      best = {rows, cols}, least = own;
  }
  return best;
}

}  // namespace primserve
