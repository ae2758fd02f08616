// Walks through decision trees, one walk in each lane.
#include "kernels/entries.h"

namespace primserve::PS_ISA {
namespace {

// Each step of a walk waits for two loads in a row, so this many vectors of walks take turns.
constexpr int kVectors = 4;
static_assert(kTreeWalkBatch % (kVectors * kLanes) == 0);

struct Nodes {
  Bits feature, low, span, children;
};

PS_INLINE Bits load_bits(const uint32_t* source) {
  Bits value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

PS_INLINE Bits at_most(Bits value, uint32_t limit) { return value < limit ? value : limit; }

// The lanes as indices in memory, from where a scalar load gets one sooner than from a register.
struct Indices {
  PS_INLINE explicit Indices(Bits value) {
    __builtin_memcpy(lanes, &value, sizeof value);
    asm("" : "+m"(lanes));
  }
  uint32_t lanes[kLanes];
};

// One load for each node and a transposition take half the time of a gather for each field.
PS_INLINE Nodes load_nodes(const ps_tree_node_t* nodes, Bits at) {
  // Counted in halves of a node, since an address can scale its index by at most 8.
  const Indices halves(at + at);
  Ints rows[4];
  PS_UNROLL for (int row = 0; row < 4; ++row) {
    rows[row] = join_quads([&](int quad) {
      const size_t offset = sizeof(ps_tree_node_t) / 2 * halves.lanes[4 * quad + row];
      Quad node;
      __builtin_memcpy(&node, reinterpret_cast<const char*>(nodes) + offset, sizeof node);
      return node;
    });
  }
  const Ints a = zip_low(rows[0], rows[2]), b = zip_low(rows[1], rows[3]);
  const Ints c = zip_high(rows[0], rows[2]), d = zip_high(rows[1], rows[3]);
  return {Bits(zip_low(a, b)), Bits(zip_high(a, b)), Bits(zip_low(c, d)), Bits(zip_high(c, d))};
}

PS_INLINE Bits load_keys(const int32_t* keys, Bits at) {
  const Indices indices(at);
  return Bits(join_quads([&](int quad) {
    const uint32_t* lanes = indices.lanes + 4 * quad;
    return Quad{keys[lanes[0]], keys[lanes[1]], keys[lanes[2]], keys[lanes[3]]};
  }));
}

}  // namespace

void walk_trees(const TreeWalks& given) {
  const TreeWalks walks = given;  // a copy, which no store can change
  for (int64_t first = 0; first < walks.count; first += kVectors * kLanes) {
    Bits at[kVectors];
    PS_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Bits trees = load_bits(walks.trees + first + v * kLanes);
      at[v] = at_most(trees + walks.first_tree, walks.last_node);
    }
    // A walk that has ended stays at its leaf until the others have ended too.
    for (Ints moved = ~Ints{}; nonzero_lanes(moved);) {
      moved = Ints{};
      PS_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t walk = first + v * kLanes;
        const Nodes node = load_nodes(walks.nodes, at[v]);
        const Bits feature = at_most(node.feature, walks.last_feature);
        const Bits key = load_keys(walks.keys, load_bits(walks.rows + walk) + feature);
        const Bits child = key - node.low > node.span ? node.children + 1 : node.children;
        const Bits inside = at_most(child, walks.last_node), next = inside > at[v] ? inside : at[v];
        moved |= Ints(next ^ at[v]);
        at[v] = next;
        __builtin_memcpy(walks.leaves + walk, &node.low, sizeof(Bits));
        __builtin_memcpy(walks.targets + walk, &node.feature, sizeof(Bits));
      }
    }
  }
}

}  // namespace primserve::PS_ISA
