#include "primitives/reference.h"
#include "tensor/elementwise.h"

namespace primserve {
namespace {

using Op = ps_binary_desc_t;

bool same_types(const Op& op) { return op.src_desc[0].data_type == op.src_desc[1].data_type; }

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &a = op.src_desc[0], &b = op.src_desc[1], &condition = op.src_desc[2],
             &dst = op.dst_desc;
  check_algorithm(ps_binary, op.alg_kind);
  check(dst, "dst");
  for (int i = 0; i < (op.alg_kind == ps_binary_select ? 3 : 2); ++i) {
    check(op.src_desc[i], "a source");
    require(broadcasts_to(op.src_desc[i], dst), "source ", op.src_desc[i],
            " does not broadcast to dst ", dst);
  }
  require(same_types(op) || op.alg_kind == ps_binary_pow, a, " and ", b, " differ in type");
  require(!is_bitwise(op.alg_kind) || !is_float(a.data_type), ps_alg_kind2str(op.alg_kind),
          " takes integers, not ", a);
  if (is_bitwise(op.alg_kind) &&
      !(request.attr.leaves_values() && request.attr.quantization.empty()))
    fail(ps_unimplemented, ps_alg_kind2str(op.alg_kind), " takes no attributes");
  require(op.alg_kind == ps_binary_select ? condition.data_type == ps_boolean : !present(condition),
          "select, and only select, takes a boolean condition");
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC_0, op.src_desc[0]},
          {PS_ARG_SRC_1, op.src_desc[1]},
          {PS_ARG_SRC_2, op.src_desc[2]},
          {PS_ARG_DST, op.dst_desc, true}};
}

std::vector<Desc*> reorderable(Request& request) {
  Op& op = request.op<Op>();
  return {&op.src_desc[0], &op.src_desc[1], &op.src_desc[2], &op.dst_desc};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fsrc:", format_name(op.src_desc[0]), " fsrc:", format_name(op.src_desc[1]),
              " fdst:", format_name(op.dst_desc), ",alg:", ps_alg_kind2str(op.alg_kind), ",",
              shape_text(op.src_desc[0]), ":", shape_text(op.src_desc[1]));
}

void resolve_layouts(Op& op) {
  resolve_row_major({&op.src_desc[0], &op.src_desc[1], &op.src_desc[2]});
  resolve_layout(op.dst_desc, order_of(op.src_desc[0]));
}

Runner vectorised(Request& request, const Kernels& kernels) {
  resolve_layouts(request.op<Op>());
  return same_types(request.op<Op>()) ? plan_binary(request, kernels, request.op<Op>()) : Runner{};
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_layouts(op);
  return [op, attr = request.attr, threads = request.threads](const Args& args) {
    const Tensor a(args, PS_ARG_SRC_0, op.src_desc[0]), b(args, PS_ARG_SRC_1, op.src_desc[1]);
    const Tensor condition(args, PS_ARG_SRC_2, op.src_desc[2]), y(args, PS_ARG_DST, op.dst_desc);
    const auto combine = [&](const Index& at, auto first, auto second) {
      if (op.alg_kind == ps_binary_select) return condition.at(at) ? first : second;
      const auto value = binary_value(op.alg_kind, first, second);
      return same_types(op) || is_float(op.dst_desc.data_type) ? value
                                                               : decltype(value)(std::trunc(value));
    };
    if (op.src_desc[0].data_type == ps_f32 || !same_types(op) || !attr.leaves_values() ||
        !attr.quantization.empty()) {
      const Quantizers q(args, attr);
      write_results(args, attr, threads, op.dst_desc, [&](const Index& at) {
        return combine(at, q.real(PS_ARG_SRC_0, at, a.at(at)), q.real(PS_ARG_SRC_1, at, b.at(at)));
      });
    } else {
      with_number(op.src_desc[0].data_type, [&]<class Number>(Number) {
        for_each_index(threads, op.dst_desc, [&](const Index& at) {
          y.set(at, combine(at, a.at<Number>(at), b.at<Number>(at)));
        });
      });
    }
  };
}

const Registration kFamily({
    .kind = ps_binary,
    .op_query = ps_query_binary_d,
    .op_size = sizeof(Op),
    .reorderable = reorderable,
    .algorithms = {ps_binary_add,        ps_binary_mul, ps_binary_max, ps_binary_min,
                   ps_binary_div,        ps_binary_sub, ps_binary_ge,  ps_binary_gt,
                   ps_binary_le,         ps_binary_lt,  ps_binary_eq,  ps_binary_ne,
                   ps_binary_select,     ps_binary_pow, ps_binary_mod, ps_binary_fmod,
                   ps_binary_and,        ps_binary_or,  ps_binary_xor, ps_binary_shift_left,
                   ps_binary_shift_right},
    .data_types = kAllTypes,
    .attributes = kScalesAndPostOps | kQuantization,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised, kElementwise, true}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
