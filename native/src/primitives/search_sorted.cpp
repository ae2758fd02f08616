#include "core/ordered_key.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_search_sorted_desc_t;

const std::vector<ps_data_type_t> kTypes = {ps_f32, ps_f64, ps_s32, ps_s64};

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &table = op.table_desc, &dst = op.dst_desc;
  check_algorithm(ps_search_sorted, op.alg_kind);
  check(src, "src");
  check(table, "table");
  check(dst, "dst");
  require(std::ranges::count(kTypes, src.data_type), "expected f32, f64, s32 or s64, got ", src);
  require(table.ndims == 1 && table.data_type == src.data_type,
          "expected a list in the type of src ", src, ", got ", table);
  require(shape(dst) == shape(src) && dst.data_type == ps_s32, "expected s32 in the shape of src ",
          src, ", got ", dst);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {
      {PS_ARG_SRC, op.src_desc}, {PS_ARG_SRC_1, op.table_desc}, {PS_ARG_DST, op.dst_desc, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fsrc:", format_name(op.src_desc), ",alg:", ps_alg_kind2str(op.alg_kind), ",",
              shape_text(op.src_desc), ":", shape_text(op.table_desc));
}

// Calls `body` with a value of one of kTypes.
template <class Body>
Runner with_key_type(ps_data_type_t type, Body body) {
  if (type == ps_f32 || type == ps_f64) return type == ps_f32 ? body(float{}) : body(double{});
  return type == ps_s32 ? body(int32_t{}) : body(int64_t{});
}

// No branch depends on the values, so the CPU overlaps the searches for neighbouring ones.
template <class T>
int64_t bisect(const T* table, int64_t size, T value) {
  const auto key = ordered_key(value);
  int64_t first = 0;
  for (; size > 1; size -= size / 2) {
    first += size / 2 * (ordered_key(table[first + size / 2 - 1]) < key);
  }
  return first + (size && ordered_key(table[first]) < key);
}

template <class T>
int64_t scan(const T* table, int64_t size, T value) {
  return std::count_if(table, table + size,
                       [&](T entry) { return ordered_key(entry) < ordered_key(value); });
}

// The result of the algorithm, given how many entries are less than the value.
template <class T>
int32_t position(const Op& op, const T* table, int64_t less, T value) {
  const int64_t size = op.table_desc.dims[0];
  const bool counts = op.alg_kind == ps_search_lower_bound ||
                      (less < size && ordered_key(table[less]) == ordered_key(value));
  return int32_t(counts ? less : size);
}

// After the search, since a thread of the pool must not throw.
template <class T>
void require_found(const Op& op, const Args& args) {
  if (op.alg_kind != ps_search_require) return;
  const T* src = args.get<T>(PS_ARG_SRC);
  const int32_t* dst = args.get<int32_t>(PS_ARG_DST);
  for (int64_t i = 0, count = element_count(op.src_desc); i < count; ++i) {
    require(dst[i] < op.table_desc.dims[0], src[i], " is not among the ", op.table_desc.dims[0],
            " known values");
  }
}

template <bool kBisects>
Runner search(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  for (Desc* desc : {&op.src_desc, &op.table_desc, &op.dst_desc}) {
    if (!resolve_layout(*desc, row_major(desc->ndims))) return {};
  }
  return with_key_type(op.src_desc.data_type, [&]<class T>(T) -> Runner {
    return [op, threads = request.threads](const Args& args) {
      const T *src = args.get<T>(PS_ARG_SRC), *table = args.get<T>(PS_ARG_SRC_1);
      int32_t* dst = args.get<int32_t>(PS_ARG_DST);
      const int64_t size = op.table_desc.dims[0], cost = 4 * std::bit_width(uint64_t(size));
      parallel_ranges(threads, element_count(op.src_desc), cost, [&](Range part, int) {
        for (int64_t i = part.begin; i < part.end; ++i) {
          const int64_t less = kBisects ? bisect(table, size, src[i]) : scan(table, size, src[i]);
          dst[i] = position(op, table, less, src[i]);
        }
      });
      require_found<T>(op, args);
    };
  });
}

const Registration kFamily({
    .kind = ps_search_sorted,
    .op_query = ps_query_search_sorted_d,
    .op_size = sizeof(Op),
    .algorithms = {ps_search_lower_bound, ps_search_find, ps_search_require},
    .data_types = kTypes,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"bisection", search<true>}},
    .reference = search<false>,
});

}  // namespace
}  // namespace primserve
