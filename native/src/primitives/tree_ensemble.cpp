#include "core/ordered_key.h"
#include "kernels/trees.h"
#include "platform/scratch.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_tree_ensemble_desc_t;

// A tree stays in the cache while a block of rows walks it. Their keys and sums should fit there
// beside it, and beyond a few hundred rows the cost of fetching the tree no longer shows.
constexpr int64_t kBlockBytes = 64 * 1024, kMostBlockRows = 256;
// One call of the kernel takes as many trees as give this many walks, so that few lanes are idle.
constexpr int64_t kWalksPerCall = 8 * kTreeWalkBatch;
// A walk through a tree of ordinary depth takes as long as moving this many elements.
constexpr int64_t kWalkCost = 24;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &nodes = op.nodes_desc, &values = op.values_desc,
             &dst = op.dst_desc;
  check_algorithm(ps_tree_ensemble, op.alg_kind);
  check(src, "src");
  check(nodes, "nodes");
  check(values, "values");
  check(dst, "dst");
  require(src.ndims == 2 && src.dims[1] > 0 && (src.data_type == ps_f32 || src.data_type == ps_s32),
          "expected f32 or s32 rows of features, got ", src);
  require(nodes.ndims == 2 && nodes.dims[1] == 4 && nodes.data_type == ps_s32,
          "expected s32 nodes of 4 fields, got ", nodes);
  require(op.trees >= 0 && op.trees <= nodes.dims[0], "nodes ", nodes, " cannot hold the roots of ",
          op.trees, " trees");
  require(values.ndims == 2 && element_count(values) > 0 &&
              (values.data_type == ps_f32 || values.data_type == ps_f64),
          "expected f32 or f64 values for at least one leaf, got ", values);
  require(dst.ndims == 2 && dst.dims[0] == src.dims[0] && dst.dims[1] >= values.dims[1] &&
              dst.data_type == values.data_type,
          "src ", src, " and values ", values, " do not give dst ", dst);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc},
          {PS_ARG_SRC_1, op.nodes_desc},
          {PS_ARG_SRC_2, op.values_desc},
          {PS_ARG_DST, op.dst_desc, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fsrc:", format_name(op.src_desc), ",alg:", ps_alg_kind2str(op.alg_kind),
              " trees:", op.trees, " nodes:", op.nodes_desc.dims[0], ",", shape_text(op.src_desc),
              ":", shape_text(op.dst_desc));
}

double identity_of(ps_alg_kind_t alg) {
  return alg == ps_reduction_sum ? 0 : alg == ps_reduction_min ? INFINITY : -INFINITY;
}

template <ps_alg_kind_t kAlg>
double combined(double total, double value) {
  if (kAlg == ps_reduction_sum) return total + value;
  return kAlg == ps_reduction_min ? std::min(total, value) : std::max(total, value);
}

// Calls `body` with the algorithm as a constant.
template <class Body>
auto with_algorithm(ps_alg_kind_t alg, Body body) {
  if (alg == ps_reduction_sum) return body.template operator()<ps_reduction_sum>();
  return alg == ps_reduction_min ? body.template operator()<ps_reduction_min>()
                                 : body.template operator()<ps_reduction_max>();
}

// Takes the rows in blocks, and each block through a few trees at a time.
template <class Value, ps_alg_kind_t kAlg>
class BlockWalker {
 public:
  BlockWalker(Request& request, const Kernels& kernels)
      : op_(request.op<Op>()),
        walk_trees_(kernels.trees->walk),
        features_(op_.src_desc.dims[1]),
        targets_(op_.dst_desc.dims[1]) {
    const int64_t rows = op_.src_desc.dims[0];
    const int64_t row_bytes = features_ * sizeof(int32_t) + targets_ * sizeof(double);
    const int64_t most = std::clamp<int64_t>(kBlockBytes / row_bytes, 1, kMostBlockRows);
    const double cost = double(rows) * double(op_.trees * kWalkCost + features_);
    threads_ = threads_for(request.threads, int64_t(std::min(cost, 0x1p50)));
    blocks_ = even_parts(threads_, 1, ceil_div(rows, most), rows);
    const int64_t block_rows = blocks_ ? ceil_div(rows, blocks_) : 0;
    keys_ = {request, threads_, block_rows * features_};
    totals_ = {request, threads_, block_rows * targets_};
    walks_ = {request, threads_, 4 * kWalksPerCall};
  }

  void operator()(const Args& args) const {
    parallel_for(threads_, blocks_, [&](int64_t block, int thread) {
      run_block(args, split(op_.src_desc.dims[0], blocks_, block), thread);
    });
  }

 private:
  void run_block(const Args& args, Range block, int thread) const {
    const int64_t rows = block.size(), group = std::min<int64_t>(kWalksPerCall / rows, op_.trees);
    const int32_t* keys = keys_of(args, block, keys_.of(args, thread));
    double* totals = totals_.of(args, thread);
    std::fill_n(totals, rows * targets_, identity_of(kAlg));

    uint32_t* trees = walks_.of(args, thread);
    uint32_t* starts = trees + kWalksPerCall;
    list_walks(group, rows, trees, starts);
    TreeWalks walks = {.nodes = args.get<ps_tree_node_t>(PS_ARG_SRC_1),
                       .last_node = uint32_t(op_.nodes_desc.dims[0] - 1),
                       .keys = keys,
                       .last_feature = uint32_t(features_ - 1),
                       .first_tree = 0,
                       .count = 0,
                       .trees = trees,
                       .rows = starts,
                       .leaves = starts + kWalksPerCall,
                       .targets = starts + 2 * kWalksPerCall};
    for (int64_t first = 0; first < op_.trees; first += group) {
      const int64_t count = std::min(group, op_.trees - first);
      walks.first_tree = uint32_t(first);
      walks.count = round_up(count * rows, kTreeWalkBatch);
      walk_trees_(walks);
      add_leaves(walks, count, rows, args.get<Value>(PS_ARG_SRC_2), totals);
    }
    std::copy_n(totals, rows * targets_, args.get<Value>(PS_ARG_DST) + block.begin * targets_);
  }

  const int32_t* keys_of(const Args& args, Range block, int32_t* room) const {
    const int64_t first = block.begin * features_, last = block.end * features_;
    if (op_.src_desc.data_type == ps_s32) return args.get<int32_t>(PS_ARG_SRC) + first;
    const float* src = args.get(PS_ARG_SRC);
    std::transform(src + first, src + last, room, [](float x) { return ordered_key(x); });
    return room;
  }

  // Walk t * rows + r takes row r through tree t. Those that fill up a batch repeat the first.
  void list_walks(int64_t group, int64_t rows, uint32_t* trees, uint32_t* starts) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t tree = 0; tree < group; ++tree) {
        trees[tree * rows + row] = uint32_t(tree);
        starts[tree * rows + row] = uint32_t(row * features_);
      }
    }
    const int64_t count = group * rows, end = round_up(count, kTreeWalkBatch);
    std::fill(trees + count, trees + end, 0);
    std::fill(starts + count, starts + end, 0);
  }

  void add_leaves(const TreeWalks& walks, int64_t trees, int64_t rows, const Value* values,
                  double* totals) const {
    const int64_t width = op_.values_desc.dims[1];
    const auto last_leaf = uint32_t(op_.values_desc.dims[0] - 1);
    const auto last_target = uint32_t(targets_ - width);
    for (int64_t row = 0; row < rows; ++row, totals += targets_) {
      if (targets_ == 1) {
        double total = *totals;  // in a register, since each addition waits for the last
        for (int64_t walk = row; walk < trees * rows; walk += rows) {
          total = combined<kAlg>(total, values[std::min(walks.leaves[walk], last_leaf)]);
        }
        *totals = total;
        continue;
      }
      for (int64_t walk = row; walk < trees * rows; walk += rows) {
        const Value* leaf = values + std::min(walks.leaves[walk], last_leaf) * width;
        double* into = totals + std::min(walks.targets[walk], last_target);
        for (int64_t i = 0; i < width; ++i) into[i] = combined<kAlg>(into[i], leaf[i]);
      }
    }
  }

  Op op_;
  void (*walk_trees_)(const TreeWalks&);
  int64_t features_, targets_, blocks_;
  int threads_;
  PerThread<int32_t> keys_;
  PerThread<double> totals_;
  PerThread<uint32_t> walks_;
};

Runner by_lanes(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  for (Desc* desc : {&op.src_desc, &op.nodes_desc, &op.values_desc, &op.dst_desc}) {
    if (!resolve_layout(*desc, row_major(2))) return {};
  }
  return with_algorithm(op.alg_kind, [&]<ps_alg_kind_t kAlg>() -> Runner {
    if (op.values_desc.data_type == ps_f32) return BlockWalker<float, kAlg>(request, kernels);
    return BlockWalker<double, kAlg>(request, kernels);
  });
}

ps_tree_node_t find_leaf(const Op& op, const Args& args, int64_t row, int64_t tree) {
  const auto node_at = [&](int64_t index) {
    const auto field = [&](int64_t column) {
      return args.get<uint32_t>(PS_ARG_SRC_1)[offset_of(op.nodes_desc, {index, column})];
    };
    return ps_tree_node_t{field(0), field(1), field(2), field(3)};
  };
  for (int64_t at = tree;;) {
    const ps_tree_node_t node = node_at(at);
    const int64_t feature = std::min<int64_t>(node.feature, op.src_desc.dims[1] - 1);
    const int64_t offset = offset_of(op.src_desc, {row, feature});
    const uint32_t key = op.src_desc.data_type == ps_s32
                             ? args.get<int32_t>(PS_ARG_SRC)[offset]
                             : ordered_key(args.get(PS_ARG_SRC)[offset]);
    const uint32_t child = node.children + (key - node.low > node.span);
    const int64_t next = std::min<int64_t>(child, op.nodes_desc.dims[0] - 1);
    if (next <= at) return node;
    at = next;
  }
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.nodes_desc, &op.values_desc, &op.dst_desc});
  const auto combine =
      with_algorithm(op.alg_kind, []<ps_alg_kind_t kAlg>() { return &combined<kAlg>; });
  return [op, combine, threads = request.threads](const Args& args) {
    const Tensor values(args, PS_ARG_SRC_2, op.values_desc), y(args, PS_ARG_DST, op.dst_desc);
    const int64_t leaves = op.values_desc.dims[0], width = op.values_desc.dims[1];
    for_each_index(threads, op.dst_desc, [&](const Index& at) {
      double total = identity_of(op.alg_kind);
      for (int64_t tree = 0; tree < op.trees; ++tree) {
        const ps_tree_node_t leaf = find_leaf(op, args, at[0], tree);
        const int64_t column = at[1] - std::min<int64_t>(leaf.feature, op.dst_desc.dims[1] - width);
        if (column < 0 || column >= width) continue;
        total = combine(total, values.at({std::min<int64_t>(leaf.low, leaves - 1), column}));
      }
      y.set(at, total);
    });
  };
}

const Registration kFamily({
    .kind = ps_tree_ensemble,
    .op_query = ps_query_tree_ensemble_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::src_desc, &Op::dst_desc>,
    .algorithms = {ps_reduction_sum, ps_reduction_min, ps_reduction_max},
    .data_types = {ps_f32, ps_f64, ps_s32},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"lanes", by_lanes}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
