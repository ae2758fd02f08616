#include "platform/arena.h"

#include <algorithm>
#include <map>
#include <queue>

#include "core/primitive.h"

namespace primserve {
namespace {

// Real models have a few gaps at a time. Looking no further keeps planning linear for any graph.
constexpr int kGapsTried = 64;

// Far beyond any machine, yet an offset within a tensor can be added to it.
constexpr int64_t kMostBytes = int64_t{1} << 61;

// The free ranges. The last one reaches to kMostBytes.
class Gaps {
 public:
  int64_t take(int64_t bytes) {
    const auto fits = [&](auto gap) { return gap->first - gap->second >= bytes; };
    auto gap = start_by_end_.begin();
    const auto last = std::prev(start_by_end_.end());
    for (int tried = 1; gap != last && !fits(gap); ++tried)
      gap = tried < kGapsTried ? std::next(gap) : last;
    if (!fits(gap)) fail(ps_out_of_memory, "the tensors need too much memory");
    const int64_t start = std::exchange(gap->second, gap->second + bytes);
    if (gap != last && gap->second == gap->first) start_by_end_.erase(gap);
    return start;
  }

  void give_back(int64_t start, int64_t end) {
    if (const auto before = start_by_end_.extract(start)) start = before.mapped();
    const auto after = start_by_end_.lower_bound(end);
    (after->second == end ? after->second : start_by_end_[end]) = start;
  }

 private:
  std::map<int64_t, int64_t> start_by_end_ = {{kMostBytes, 0}};
};

}  // namespace

Arena plan_arena(std::span<const Lifetime> lifetimes) {
  struct Live {
    int64_t last_step, start, end;
    bool operator<(const Live& other) const { return last_step > other.last_step; }
  };
  std::priority_queue<Live> live;
  Gaps gaps;
  Arena arena;
  arena.offsets.reserve(lifetimes.size());
  for (const Lifetime& each : lifetimes) {
    for (; !live.empty() && live.top().last_step < each.first_step; live.pop())
      gaps.give_back(live.top().start, live.top().end);
    // One byte more than the most is enough to be refused, and cannot overflow.
    const int64_t bytes = round_up(std::clamp<int64_t>(each.bytes, 0, kMostBytes + 1), kAlignment);
    const int64_t start = arena.offsets.emplace_back(bytes ? gaps.take(bytes) : 0);
    if (bytes) live.push({each.last_step, start, start + bytes});
    arena.bytes = std::max(arena.bytes, start + bytes);
  }
  return arena;
}

}  // namespace primserve
