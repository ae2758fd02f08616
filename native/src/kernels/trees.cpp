// Walks through decision trees, one walk in each lane.
#include "kernels/trees.h"

#include "kernels/entries.h"

namespace primserve::PS_ISA {
namespace {

constexpr int kVectors = kTreeWalkBatch / kLanes;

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
  PS_INLINE void set(Bits value) {
    __builtin_memcpy(lanes, &value, sizeof value);
    asm("" : "+m"(lanes));
  }
  alignas(Bits) uint32_t lanes[kLanes];
};

// One load for each node and a transposition take half the time of a gather for each field. The
// indices count halves of a node, since an address can scale its index by at most 8.
PS_INLINE Nodes load_nodes(const ps_tree_node_t* nodes, const Indices& halves) {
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

PS_INLINE Bits load_keys(const int32_t* keys, const Indices& indices) {
  return Bits(join_quads([&](int quad) {
    const uint32_t* lanes = indices.lanes + 4 * quad;
    return Quad{keys[lanes[0]], keys[lanes[1]], keys[lanes[2]], keys[lanes[3]]};
  }));
}

// A step waits for a node and then for a key. Loading all the nodes before any key lets those
// waits overlap, which doubles the speed. A walk that has ended stays at its leaf until all have.
PS_INLINE void walk_batch(const TreeWalks& walks, int64_t first) {
  Bits at[kVectors];
  Nodes nodes[kVectors];
  Indices halves[kVectors], features[kVectors];
  PS_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Bits trees = load_bits(walks.trees + first + v * kLanes);
    at[v] = at_most(trees + walks.first_tree, walks.last_node);
    halves[v].set(at[v] + at[v]);
  }
  Bits moved;
  do {
    PS_UNROLL for (int v = 0; v < kVectors; ++v) {
      nodes[v] = load_nodes(walks.nodes, halves[v]);
      const Bits rows = load_bits(walks.rows + first + v * kLanes);
      features[v].set(rows + at_most(nodes[v].feature, walks.last_feature));
    }
    moved = Bits{};
    PS_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Nodes& node = nodes[v];
      const Bits key = load_keys(walks.keys, features[v]);
      const Bits child = key - node.low > node.span ? node.children + 1 : node.children;
      const Bits inside = at_most(child, walks.last_node), next = inside > at[v] ? inside : at[v];
      moved |= next ^ at[v];
      at[v] = next;
      halves[v].set(next + next);
    }
  } while (nonzero_lanes(Ints(moved)));
  PS_UNROLL for (int v = 0; v < kVectors; ++v) {
    __builtin_memcpy(walks.leaves + first + v * kLanes, &nodes[v].low, sizeof(Bits));
    __builtin_memcpy(walks.targets + first + v * kLanes, &nodes[v].feature, sizeof(Bits));
  }
}

}  // namespace

void walk_trees(const TreeWalks& given) {
  const TreeWalks walks = given;  // a copy, which no store can change
  for (int64_t first = 0; first < walks.count; first += kTreeWalkBatch) walk_batch(walks, first);
}

constexpr TreeKernels trees_kernels = {
    .walk = walk_trees,
};

}  // namespace primserve::PS_ISA
