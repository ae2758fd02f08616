// The arena's plan: tensors share memory only when their lifetimes allow it.
#include "harness.h"
#include "platform/arena.h"

TEST(tensors_that_live_together_never_overlap, 200) {
  std::vector<Lifetime> lifetimes;
  for (int64_t step = 0, count = pick(1, 300); int64_t(lifetimes.size()) < count;) {
    const int64_t sizes[] = {0, 1, 64, 100, 5000};
    step += pick(0, 1);
    lifetimes.push_back({sizes[pick(0, 4)], step, step + (pick(0, 1) ? pick(0, 3) : pick(0, 150))});
  }
  const Arena arena = plan_arena(lifetimes);
  for (size_t i = 0; i < lifetimes.size(); ++i) {
    const int64_t start = arena.offsets[i], end = start + lifetimes[i].bytes;
    CHECK(start >= 0 && start % 64 == 0 && end <= arena.bytes);
    for (size_t j = 0; j < i; ++j) {
      const int64_t other_end = arena.offsets[j] + lifetimes[j].bytes;
      CHECK(lifetimes[j].last_step < lifetimes[i].first_step ||
            std::max(start, arena.offsets[j]) >= std::min(end, other_end));
    }
  }
}

TEST(a_chain_needs_room_for_two, 1) {
  std::vector<Lifetime> chain;
  for (int64_t step = 0; step < 20; ++step) chain.push_back({640, step, step + 1});
  CHECK(plan_arena(chain).bytes == 1280);
}

TEST(neighbouring_gaps_are_joined, 1) {
  const Lifetime lifetimes[] = {{64, 0, 0}, {64, 0, 1}, {64, 0, 0}, {64, 0, 2}, {192, 2, 2}};
  CHECK(plan_arena(lifetimes).bytes == 256);
}

TEST(an_arena_beyond_any_memory_is_refused, 1) {
  for (const int64_t bytes : {INT64_MAX, int64_t{1} << 61}) {
    const Lifetime lifetimes[] = {{bytes, 0, 1}, {bytes, 1, 1}};
    CHECK(guard([&] { plan_arena(lifetimes); }) == ps_out_of_memory);
  }
}
