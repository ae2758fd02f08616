#include <numeric>

#include "platform/scratch.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_top_k_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &dst = op.dst_desc, &indices = op.indices_desc;
  check_algorithm(ps_top_k, op.alg_kind);
  check(src, "src");
  check(dst, "dst");
  check(indices, "indices");
  check_axis(op.axis, src);
  require(dst.ndims == src.ndims &&
              shape(collapsed(dst, op.axis)) == shape(collapsed(src, op.axis)) &&
              dst.dims[op.axis] <= src.dims[op.axis] && dst.data_type == src.data_type,
          "dst ", dst, " cannot be picked from src ", src);
  require(shape(indices) == shape(dst) && indices.data_type == ps_s64,
          "expected s64 indices in the shape of dst ", dst, ", got ", indices);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc},
          {PS_ARG_DST, op.dst_desc, true},
          {PS_ARG_DST_1, op.indices_desc, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fsrc:", format_name(op.src_desc), ",alg:", ps_alg_kind2str(op.alg_kind),
              " axis:", op.axis, ",", shape_text(op.src_desc), ":", shape_text(op.dst_desc));
}

// Whether value a, at position i, comes before value b, at position j.
template <class Number>
bool precedes(ps_alg_kind_t alg, Number a, int64_t i, Number b, int64_t j) {
  if (alg == ps_reduction_min) std::swap(a, b);
  if (a > b || a < b) return a > b;
  return (a != a) != (b != b) ? a != a : i < j;
}

// Keeps the positions of the best k so far in a heap, whose top is the worst of them.
template <class T>
void select_rows(const Op& op, int threads, PerThread<int32_t> heaps, const Args& args) {
  using Number = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  const int64_t count = op.src_desc.dims[op.axis], k = op.dst_desc.dims[op.axis];
  const int64_t step = stride(op.src_desc, op.axis);
  const Desc starts = collapsed(op.src_desc, op.axis);
  parallel_ranges(threads, element_count(starts), count, [&](Range rows, int thread) {
    int32_t* heap = heaps.of(args, thread);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      Index at = unravel(starts, row);
      const T* x = args.get<T>(PS_ARG_SRC) + offset_of(op.src_desc, at);
      const auto before = [&](int32_t i, int32_t j) {
        return precedes(op.alg_kind, convert<Number>(x[i * step]), i, convert<Number>(x[j * step]),
                        j);
      };
      std::iota(heap, heap + k, 0);
      std::make_heap(heap, heap + k, before);
      for (int32_t i = int32_t(k); i < count; ++i) {
        if (!before(i, heap[0])) continue;
        std::pop_heap(heap, heap + k, before);
        heap[k - 1] = i;
        std::push_heap(heap, heap + k, before);
      }
      std::sort_heap(heap, heap + k, before);
      for (int64_t& rank = at[op.axis]; rank < k; ++rank) {
        args.get<T>(PS_ARG_DST)[offset_of(op.dst_desc, at)] = x[heap[rank] * step];
        args.get<int64_t>(PS_ARG_DST_1)[offset_of(op.indices_desc, at)] = heap[rank];
      }
    }
  });
}

Runner by_heap(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.dst_desc, &op.indices_desc});
  if (!is_plain(op.src_desc)) return {};
  const PerThread<int32_t> heaps(request, op.dst_desc.dims[op.axis]);
  const auto select = with_type(op.src_desc.data_type, []<class T>(T) { return &select_rows<T>; });
  return std::bind_front(select, op, request.threads, heaps);
}

// An element's rank is the number of those that come before it.
template <class Number>
void count_ranks(const Op& op, int threads, const Args& args) {
  const Tensor x(args, PS_ARG_SRC, op.src_desc), y(args, PS_ARG_DST, op.dst_desc);
  const Tensor indices(args, PS_ARG_DST_1, op.indices_desc);
  for_each_index(threads, op.src_desc, [&](const Index& own) {
    Index other = own, place = own;
    place[op.axis] = 0;
    for (int64_t& i = other[op.axis] = 0; i < op.src_desc.dims[op.axis]; ++i) {
      place[op.axis] +=
          precedes(op.alg_kind, x.at<Number>(other), i, x.at<Number>(own), own[op.axis]);
      if (place[op.axis] == op.dst_desc.dims[op.axis]) return;
    }
    y.copy(place, x, own);
    indices.set(place, own[op.axis]);
  });
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.dst_desc, &op.indices_desc});
  const auto rank = with_number(op.src_desc.data_type, []<class T>(T) { return &count_ranks<T>; });
  return std::bind_front(rank, op, request.threads);
}

const Registration kFamily({
    .kind = ps_top_k,
    .op_query = ps_query_top_k_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::src_desc, &Op::dst_desc, &Op::indices_desc>,
    .algorithms = {ps_reduction_max, ps_reduction_min},
    .data_types = kAllTypes,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"heap", by_heap}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
