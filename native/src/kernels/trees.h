// Walks through decision trees.
#pragma once

#include "kernels/kernels.h"

namespace primserve {

// The tree kernel takes its walks in whole batches of this many.
constexpr int kTreeWalkBatch = 64;

// Walks from a root to a leaf, each through its own tree and for its own row.
struct TreeWalks {
  const ps_tree_node_t* nodes;
  uint32_t last_node;
  const int32_t* keys;  // of the features of a block of rows
  uint32_t last_feature;
  uint32_t first_tree;
  int64_t count;
  // For each walk: its tree, counted from the first, and where its row begins among the keys.
  const uint32_t* trees;
  const uint32_t* rows;
  // For each walk: the row of values and the first target, as its leaf gives them.
  uint32_t* leaves;
  uint32_t* targets;
};

struct TreeKernels {
  void (*walk)(const TreeWalks& walks);
};

}  // namespace primserve
