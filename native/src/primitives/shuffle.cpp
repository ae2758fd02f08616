#include "primitives/reference.h"
#include "tensor/copy.h"

namespace primserve {
namespace {

using Op = ps_shuffle_desc_t;

bool is_backward(const Op& op) { return op.prop_kind == ps_backward_data; }
int from_role(const Op& op) { return is_backward(op) ? PS_ARG_DIFF_DST : PS_ARG_SRC; }
int to_role(const Op& op) { return is_backward(op) ? PS_ARG_DIFF_SRC : PS_ARG_DST; }

// The input's axis is a matrix with this many columns, and the output's is its transpose.
int columns(const Op& op) {
  return is_backward(op) ? std::max(op.data_desc.dims[op.axis] / op.group_size, 1) : op.group_size;
}

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  if (!is_backward(op)) check_forward(op.prop_kind);
  check(op.data_desc, "the data");
  check_axis(op.axis, op.data_desc);
  require(op.group_size > 0 && op.data_desc.dims[op.axis] % op.group_size == 0, "groups of ",
          op.group_size, " do not divide axis ", op.axis, " of ", op.data_desc);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{from_role(op), op.data_desc}, {to_role(op), op.data_desc, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join(ps_prop_kind2str(op.prop_kind), ",dt:", ps_dt2str(op.data_desc.data_type),
              " fmt:", format_name(op.data_desc), ",axis:", op.axis, " group_size:", op.group_size,
              ",", shape_text(op.data_desc));
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  const Desc& data = op.data_desc;
  resolve_row_major({&op.data_desc});
  if (!is_plain(data) || data.ndims == PS_MAX_NDIMS) return {};
  const int64_t cols = columns(op), rows = data.dims[op.axis] / cols, step = stride(data, op.axis);
  // The axis becomes the rows, and a new last axis the columns.
  const auto matrix = [&](int64_t row_stride, int64_t col_stride) {
    Shape sizes = shape(data),
          strides(blocking(data).strides[0], blocking(data).strides[0] + data.ndims);
    sizes[op.axis] = rows;
    strides[op.axis] = row_stride;
    sizes.push_back(cols);
    strides.push_back(col_stride);
    return strided_desc(sizes, data.data_type, strides);
  };
  return [copy = Copy(kernels, matrix(cols * step, step), matrix(step, rows * step)),
          from = from_role(op), to = to_role(op), threads = request.threads](const Args& args) {
    copy.run(threads, args.get<void>(from), args.get<void>(to));
  };
}

Runner reference(Request& request, const Kernels&) {
  resolve_row_major({&request.op<Op>().data_desc});
  return [op = request.op<Op>(), threads = request.threads](const Args& args) {
    const Tensor x(args, from_role(op), op.data_desc), y(args, to_role(op), op.data_desc);
    const int64_t cols = columns(op), rows = op.data_desc.dims[op.axis] / cols;
    for_each_index(threads, op.data_desc, [&](const Index& in) {
      Index out = in;
      out[op.axis] = in[op.axis] % cols * rows + in[op.axis] / cols;
      y.copy(out, x, in);
    });
  };
}

const Registration kFamily({
    .kind = ps_shuffle,
    .op_query = ps_query_shuffle_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::data_desc>,
    .data_types = kStoredTypes,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised, kTranspose}},
    .reference = reference,
    .prop_kinds = {ps_forward_training, ps_forward_inference, ps_backward_data},
});

}  // namespace
}  // namespace primserve
