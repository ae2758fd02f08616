// How runs share the CPUs, on machines that are only described.
#include <set>

#include "harness.h"
#include "platform/leases.h"

namespace {

// Two packages of two L3 domains of eight cores. CPU n + 32 is the second thread of core n.
std::vector<Cpu> server() {
  std::vector<Cpu> cpus;
  for (int id = 0; id < 64; ++id) cpus.push_back({id, id % 32, id % 32 / 8 * 8, id % 32 / 16});
  return cpus;
}

std::vector<int> slots_of(const Lease& lease) { return {lease.slots, lease.slots + lease.size}; }

std::set<int> domains_of(const Lease& lease) {
  std::set<int> domains;
  for (int slot : slots_of(lease)) domains.insert(slot % 32 / 8);
  return domains;
}

}  // namespace

TEST(a_run_stays_in_one_l3_domain_where_it_fits, 1) {
  Leases leases(server(), 32);
  Lease first, second, third;
  leases.renew(first, 6, 19);
  CHECK(first.size == 6 && domains_of(first) == std::set{2});
  // Its own domain has two cores left, and the next is in the same package.
  leases.renew(second, 4, 20);
  CHECK(second.size == 4 && domains_of(second) == std::set{3});
  leases.renew(third, 16, 32 + 9);
  CHECK(third.size == 16 && domains_of(third) == (std::set{0, 1}));
  CHECK(leases.neighbours(9) ==
        (std::vector{8, 9, 10, 11, 12, 13, 14, 15, 40, 41, 42, 43, 44, 45, 46, 47}));
}

TEST(smt_threads_come_after_all_cores_and_nothing_comes_after_them, 1) {
  Leases leases(server(), 32);
  Lease lease;
  leases.renew(lease, 32, 40);
  const std::vector<int> cores = slots_of(lease);
  CHECK(cores.size() == 32 && std::ranges::max(cores) == 31);
  leases.renew(lease, kMaxThreads, 0);
  CHECK(lease.size == 64 && !lease.is_stale && std::equal(cores.begin(), cores.end(), lease.slots));
}

TEST(a_wide_run_makes_room_for_a_narrow_one_and_takes_it_back, 1) {
  Leases leases(server(), 32);
  Lease wide, narrow;
  leases.renew(wide, 32, 0);
  const std::vector<int> all = slots_of(wide);
  leases.renew(narrow, 2, 0);
  CHECK(wide.is_stale && wide.share == 30 && narrow.share == 2);
  leases.renew(wide, 32, 0);
  leases.renew(narrow, 2, 0);
  CHECK(wide.size == 30 && narrow.size == 2 && !wide.is_stale && !narrow.is_stale);
  CHECK(std::ranges::max(slots_of(narrow)) < 32);
  leases.end(narrow);
  CHECK(wide.is_stale);
  leases.renew(wide, 32, 0);
  CHECK(slots_of(wide) == all);
}

TEST(shares_are_fair_and_no_slot_is_leased_twice, 50) {
  const int cores = pick(1, 32);
  Leases leases(server(), cores);
  std::vector<Lease> runs(pick(1, 40));
  for (int change = 0; change < 50; ++change) {
    Lease& changed = runs[pick(0, int(runs.size()) - 1)];
    one_in(3) ? leases.end(changed)
              : leases.renew(changed, pick(2, one_in(9) ? 99 : 8), pick(-1, 63));
    // Each run gives up what it must at its next region, and gets what it lacks at the one after.
    for (int region = 0; region < 2; ++region) {
      for (Lease& run : runs) {
        if (run.is_stale) leases.renew(run, run.wanted, pick(0, 63));
      }
    }
    std::set<int> taken;
    int held = 0, wanted = 0, widest = 0, largest = 0;
    for (const Lease& run : runs) {
      taken.insert(run.slots, run.slots + run.size);
      held += run.size, wanted += run.wanted;
      widest = std::max(widest, run.wanted), largest = std::max(largest, run.size);
    }
    CHECK(held == std::ssize(taken) && held == std::min({wanted, std::max(cores, widest), 64}));
    for (const Lease& run : runs)
      CHECK(!run.is_stale && run.size <= run.wanted &&
            run.size >= std::min(run.wanted, largest - 1));
  }
}
