#include "gemm/matmul.h"

#include "gemm/wide_matmul.h"
#include "primitives/reference.h"
#include "primitives/weighted.h"

namespace primserve {
namespace {

using Op = ps_matmul_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &a = op.src_desc, &b = op.weights_desc, &c = op.dst_desc;
  check_tensors<Op>(request);
  const int cols = c.ndims - 1, rows = cols - 1;
  bool agree = c.ndims >= 2 && a.ndims == c.ndims && b.ndims == c.ndims &&
               a.dims[rows] == c.dims[rows] && a.dims[cols] == b.dims[rows] &&
               b.dims[cols] == c.dims[cols];
  for (int axis = 0; agree && axis < rows; ++axis) {
    agree = broadcast_size(a.dims[axis], b.dims[axis]) == c.dims[axis];
  }
  require(agree, "src ", a, " times weights ", b, " does not give dst ", c);
  require(!present(op.bias_desc) || broadcasts_to(op.bias_desc, c), "bias ", op.bias_desc,
          " does not broadcast to dst ", c);
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,", describe_formats(op), ",,", shape_text(op.src_desc), ":",
              shape_text(op.weights_desc));
}

template <bool kIsQuantized>
Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.bias_desc, &op.dst_desc});
  const WeightKind* kind = WeightKind::of(op.src_desc, op.weights_desc);
  if (!kind || kind->is_quantized != kIsQuantized) return {};
  const int cols = op.dst_desc.ndims - 1;
  resolve_packed(*kind, kernels, op.weights_desc, matmul_order(cols + 1), cols);
  return plan_matmul(request, kernels, *kind, op, op.src_desc.dims[cols]);
}

template <class Number>
void multiply_exactly(const Op& op, int threads, const Args& args) {
  const Tensor a(args, PS_ARG_SRC, op.src_desc), b(args, PS_ARG_WEIGHTS, op.weights_desc);
  const int cols = op.dst_desc.ndims - 1, rows = cols - 1;
  for_each_index(threads, op.dst_desc, [&](const Index& out) {
    Number sum = 0;
    Index left = out, right = out;
    for (int64_t k = 0; k < op.src_desc.dims[cols]; ++k) {
      left[cols] = right[rows] = k;
      const Number product = binary_value(ps_binary_mul, a.at<Number>(left), b.at<Number>(right));
      sum = binary_value(ps_binary_add, sum, product);
    }
    Tensor(args, PS_ARG_DST, op.dst_desc).set(out, sum);
  });
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.weights_desc, &op.bias_desc, &op.dst_desc});
  if (is_wide_matmul(request)) {
    const auto multiply =
        with_number(op.dst_desc.data_type, []<class T>(T) { return &multiply_exactly<T>; });
    return std::bind_front(multiply, op, request.threads);
  }
  return [op, attr = request.attr, threads = request.threads](const Args& args) {
    const Tensor a(args, PS_ARG_SRC, op.src_desc), b(args, PS_ARG_WEIGHTS, op.weights_desc);
    const Quantizers q(args, attr);
    const int cols = op.dst_desc.ndims - 1, rows = cols - 1;
    write_results(args, attr, threads, op.dst_desc, [&](const Index& out) {
      double sum = 0, zero = q.zero(PS_ARG_SRC, out);
      Index left = out, right = out;
      for (int64_t k = 0; k < op.src_desc.dims[cols]; ++k) {
        left[cols] = right[rows] = k;
        sum += (a.at(left) - zero) * b.at(right);
      }
      return q.product(sum, out, op.bias_desc, out);
    });
  };
}

const Registration kFamily({
    .kind = ps_matmul,
    .op_query = ps_query_matmul_d,
    .op_size = sizeof(Op),
    .reorderable = weighted_descs<Op>,
    .data_types =
        [] {
          std::vector<ps_data_type_t> types = kWeightedTypes;
          types.insert(types.end(), {ps_f16, ps_f64, ps_s64, ps_u64});
          return types;
        }(),
    .attributes = kScalesAndPostOps | kQuantization | kLiveRows,
    .check = check_op,
    .arguments = weighted_arguments<Op>,
    .describe = describe,
    .implementations = {{"gemm", vectorised<false>, kGemm},
                        {"int8", vectorised<true>, kInt8Gemm, true},
                        {"wide", plan_wide_matmul}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
