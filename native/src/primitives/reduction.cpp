#include "core/hoisted.h"
#include "kernels/reduce.h"
#include "primitives/reference.h"
#include "tensor/axis_layout.h"

namespace primserve {
namespace {

using Op = ps_reduction_desc_t;

// How an algorithm combines two values, and where it starts.
struct Rule {
  Fold fold;
  ps_alg_kind_t combine;
  double identity;
};

Rule rule_of(const Op& op) {
  switch (op.alg_kind) {
    case ps_reduction_max: return {Fold::kMax, ps_binary_max, -INFINITY};
    case ps_reduction_min: return {Fold::kMin, ps_binary_min, INFINITY};
    case ps_reduction_mul: return {Fold::kProduct, ps_binary_mul, 1};
    // The mean of nothing is 0, as an empty EmbeddingBag needs it to be.
    case ps_reduction_mean:
      return {element_count(op.src_desc) ? Fold::kMean : Fold::kSum, ps_binary_add, 0};
    default: return {Fold::kSum, ps_binary_add, 0};
  }
}

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check_algorithm(ps_reduction, op.alg_kind);
  check(op.src_desc, "src");
  check(op.dst_desc, "dst");
  require(broadcasts_to(op.dst_desc, op.src_desc), "src ", op.src_desc, " does not reduce to dst ",
          op.dst_desc);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc}, {PS_ARG_DST, op.dst_desc, true}};
}

// For the 64-bit types, which no kernel takes.
template <class Number>
void reduce_lines(const AxisLayout& layout, const Rule& rule, int threads, const Args& args) {
  const Number* src = args.get<Number>(PS_ARG_SRC);
  Number* dst = args.get<Number>(PS_ARG_DST);
  with_binary_function<Number>(rule.combine, [&](auto combine) {
    layout.for_each(threads, [&](int64_t from, int64_t to, Axes axes) {
      for (int64_t col = 0; col < axes.cols; ++col) {
        Number total = convert<Number>(rule.identity);
        for (int64_t i = 0; i < axes.count; ++i)
          total = combine(total, src[from + col + i * axes.stride]);
        dst[to + col] = rule.fold == Fold::kMean
                            ? binary_value(ps_binary_div, total, Number(axes.count))
                            : total;
      }
    });
  });
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc});
  unsigned axes = 0;
  for (int axis = 0; axis < op.src_desc.ndims; ++axis) {
    axes |= unsigned(op.src_desc.dims[axis] != op.dst_desc.dims[axis]) << axis;
  }
  const auto layout = AxisLayout::of(op.src_desc, axes);
  if (!layout || !resolve_layout(op.dst_desc, order_of(op.src_desc))) return {};
  if (const auto type = op.src_desc.data_type;
      size_of(type) == 8 && type == op.dst_desc.data_type) {
    const auto reduce = with_number(type, []<class T>(T) { return &reduce_lines<T>; });
    return std::bind_front(reduce, *layout, rule_of(op), request.threads);
  }
  if (!all_f32({&op.src_desc, &op.dst_desc})) return {};
  return [layout, fold = rule_of(op).fold, &kernels, threads = request.threads](const Args& args) {
    const float* src = args.get(PS_ARG_SRC);
    float* dst = args.get(PS_ARG_DST);
    layout->for_each(threads, [&](int64_t from, int64_t to, Axes axes) {
      kernels.reduce->reduce(fold, src + from, dst + to, axes);
    });
  };
}

template <class Number>
void reduce_elements(const Op& op, int threads, const Args& args) {
  const Tensor x(args, PS_ARG_SRC, op.src_desc), y(args, PS_ARG_DST, op.dst_desc);
  const Rule rule = rule_of(op);
  const Desc reduced = sharing(op.src_desc, op.dst_desc);
  for_each_index(threads, op.dst_desc, [&](const Index& out) {
    // Even the lowest number would read as true.
    const bool is_any = op.src_desc.data_type == ps_boolean && rule.fold == Fold::kMax;
    Number total = is_any ? 0 : convert<Number>(rule.identity);
    for_each_in_box(out, reduced, [&](const Index& in) {
      total = binary_value(rule.combine, total, x.at<Number>(in));
    });
    const Number divisor = Number(rule.fold == Fold::kMean ? element_count(reduced) : 1);
    y.set(out, binary_value(ps_binary_div, total, divisor));
  });
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.dst_desc});
  const Desc& widest = is_float(op.dst_desc.data_type) ? op.dst_desc : op.src_desc;
  const auto reduce = with_number(widest.data_type, []<class T>(T) { return &reduce_elements<T>; });
  return std::bind_front(reduce, op, request.threads);
}

const Registration kFamily({
    .kind = ps_reduction,
    .op_query = ps_query_reduction_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::src_desc, &Op::dst_desc>,
    .algorithms = {ps_reduction_max, ps_reduction_min, ps_reduction_sum, ps_reduction_mul,
                   ps_reduction_mean},
    .data_types = kAllTypes,
    .check = check_op,
    .arguments = arguments,
    .describe = describe_src_to_dst<Op>,
    .implementations = {{"simd", vectorised, kReduce}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
