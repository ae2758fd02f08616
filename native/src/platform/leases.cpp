#include "platform/leases.h"

#include <set>
#include <tuple>
#include <utility>

namespace primserve {

Leases::Leases(std::span<const Cpu> cpus, int cores) : cores_(cores) {
  std::set<int> seen_cores;
  for (const Cpu& cpu : cpus) {
    const bool is_smt = !seen_cores.insert(cpu.core).second;
    auto group = std::ranges::find_if(groups_, [&](const Group& each) {
      return each.domain == cpu.domain && each.is_smt == is_smt;
    });
    if (group == groups_.end()) group = groups_.insert(group, {cpu.domain, cpu.package, is_smt});
    group->slots.push_back(uint16_t(slots_.size()));
    ++group->free;
    slots_.push_back({cpu, int(group - groups_.begin())});
  }
}

void Leases::renew(Lease& lease, int wanted, int cpu) {
  if (wanted != lease.wanted) {
    unlink(lease);
    lease.wanted = wanted;
    Lease** place = &leases_;
    while (*place && (*place)->wanted < wanted) place = &(*place)->next;
    lease.next = std::exchange(*place, &lease);
    apportion();
  }
  shrink(lease, lease.share);
  grow(lease, cpu);
  lease.is_stale.store(lease.size != lease.share, std::memory_order_relaxed);
}

void Leases::end(Lease& lease) {
  shrink(lease, 0);
  unlink(lease);
  lease.wanted = 0;
  apportion();
}

std::vector<int> Leases::neighbours(int slot) const {
  std::vector<int> cpus;
  for (const Slot& each : slots_) {
    if (each.cpu.domain == slots_[slot].cpu.domain) cpus.push_back(each.cpu.id);
  }
  return cpus.size() == slots_.size() ? std::vector<int>() : cpus;
}

void Leases::unlink(Lease& lease) {
  Lease** place = &leases_;
  while (*place && *place != &lease) place = &(*place)->next;
  if (*place) *place = lease.next;
}

// Max-min fairness: a run that wants less than an equal part leaves the rest to the others.
void Leases::apportion() {
  int runs = 0, left = cores_;
  for (const Lease* each = leases_; each; each = each->next, ++runs)
    left = std::max(left, each->wanted);
  left = std::min(left, int(slots_.size()));
  shared_ = 0;
  for (Lease* each = leases_; each; each = each->next) {
    left -= each->share = std::min(each->wanted, left / runs--);
    shared_ += each->share;
    each->is_stale.store(each->size != each->share, std::memory_order_relaxed);
  }
}

void Leases::grow(Lease& lease, int cpu) {
  // What another run has yet to give up is waited for, and not replaced by an SMT thread.
  const int size = std::min(lease.share, lease.size + shared_ - leased_);
  if (lease.size >= size) return;
  leased_ += size - lease.size;
  const auto own = std::ranges::find(slots_, cpu, [](const Slot& each) { return each.cpu.id; });
  const Cpu& caller = (own == slots_.end() ? slots_.front() : *own).cpu;
  while (lease.size < size) {
    const Cpu& home = lease.size ? slots_[lease.slots[0]].cpu : caller;
    // Whole cores come before SMT threads. Then the run stays at home if it has begun there or
    // fits there, and otherwise goes where it has to span the fewest domains.
    Group& group = *std::ranges::max_element(groups_, {}, [&](const Group& each) {
      const bool is_home = each.domain == home.domain;
      return std::tuple(each.free > 0, !each.is_smt,
                        is_home && (lease.size > 0 || each.free >= lease.share),
                        each.package == home.package, each.free, is_home);
    });
    for (uint16_t slot : group.slots) {
      if (lease.size == size) break;
      if (!std::exchange(slots_[slot].is_free, false)) continue;
      lease.slots[lease.size++] = slot;
      --group.free;
    }
  }
}

void Leases::shrink(Lease& lease, int size) {
  while (lease.size > size) {
    Slot& slot = slots_[lease.slots[--lease.size]];
    slot.is_free = true;
    --leased_;
    ++groups_[slot.group].free;
  }
}

}  // namespace primserve
