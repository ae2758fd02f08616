// Running sums and running products.
#include "kernels/reduce.h"
#include "primitives/reference.h"
#include "tensor/axis_layout.h"

namespace primserve {
namespace {

using Op = ps_prefix_sum_desc_t;

void check_op(const Request& request) {
  check(request.op<Op>().data_desc, "src");
  check_axis(request.op<Op>().axis, request.op<Op>().data_desc);
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return describe_data(ps_prop_kind_undef, op.data_desc, join("axis:", op.axis));
}

ps_alg_kind_t algorithm(const Op& op) {
  return op.primitive_kind == ps_prefix_sum ? ps_binary_add : ps_binary_mul;
}

// Each sum waits for the one before, so only neighbouring columns can share a vector.
template <class Number>
void sum_lines(ps_alg_kind_t alg, const AxisLayout& layout, int threads, const Args& args) {
  using Wide = std::conditional_t<std::is_integral_v<Number>, int64_t, Number>;
  const Number* src = args.get<Number>(PS_ARG_SRC);
  Number* dst = args.get<Number>(PS_ARG_DST);
  layout.for_each(threads, [&](int64_t first, int64_t, Axes axes) {
    for (int64_t row = 0, at = first; row < axes.count; ++row, at += axes.stride) {
      for (int64_t i = at; i < at + axes.cols; ++i) {
        dst[i] =
            row ? convert<Number>(binary_value<Wide>(alg, dst[i - axes.stride], src[i])) : src[i];
      }
    }
  });
}

Runner by_lines(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.data_desc});
  const auto layout = AxisLayout::of(op.data_desc, 1u << op.axis);
  const ps_data_type_t type = op.data_desc.data_type;
  if (!layout || !std::ranges::count(family_of(ps_prefix_sum).data_types, type)) return {};
  const auto sum = type == ps_f32   ? sum_lines<float>
                   : type == ps_f64 ? sum_lines<double>
                   : type == ps_s32 ? sum_lines<int32_t>
                                    : sum_lines<int64_t>;
  return std::bind_front(sum, algorithm(op), *layout, request.threads);
}

template <class Number>
void sum_elements(const Op& op, int threads, const Args& args) {
  const Tensor x(args, PS_ARG_SRC, op.data_desc), y(args, PS_ARG_DST, op.data_desc);
  for_each_index(threads, collapsed(op.data_desc, op.axis), [&](Index at) {
    for (Number sum = op.primitive_kind == ps_prefix_product;
         at[op.axis] < op.data_desc.dims[op.axis]; ++at[op.axis]) {
      y.set(at, sum = binary_value(algorithm(op), sum, x.at<Number>(at)));
    }
  });
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.data_desc});
  const auto sum = with_number(op.data_desc.data_type, []<class T>(T) { return &sum_elements<T>; });
  return std::bind_front(sum, op, request.threads);
}

Family family(ps_primitive_kind_t kind) {
  return {
      .kind = kind,
      .op_query = ps_query_prefix_sum_d,
      .op_size = sizeof(Op),
      .reorderable = descs<Op, &Op::data_desc>,
      .data_types = {ps_f32, ps_f64, ps_s32, ps_s64},
      .check = check_op,
      .arguments = data_arguments<Op>,
      .describe = describe,
      .implementations = {{"lines", by_lines}},
      .reference = reference,
  };
}

const Registration kSums(family(ps_prefix_sum)), kProducts(family(ps_prefix_product));

}  // namespace
}  // namespace primserve
