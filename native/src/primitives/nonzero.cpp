#include "primitives/reference.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

using Op = ps_nonzero_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &dst = op.dst_desc, &count = op.count_desc;
  check(src, "src");
  check(dst, "dst");
  check(count, "count");
  require(src.ndims == 1 && src.data_type == ps_boolean, "expected a list of booleans, got ", src);
  require(shape(dst) == shape(src) && dst.data_type == ps_s64,
          "expected s64 positions in the shape of src ", src, ", got ", dst);
  require(shape(count) == Shape{1} && count.data_type == ps_s64, "expected one s64 count, got ",
          count);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc},
          {PS_ARG_DST, op.dst_desc, true},
          {PS_ARG_DST_1, op.count_desc, true}};
}

std::string describe(const Request& request) {
  return describe_data(ps_prop_kind_undef, request.op<Op>().src_desc, "");
}

// Every position is written, and only a true value moves on from it, so no branch is mispredicted.
Runner by_scan(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.dst_desc, &op.count_desc});
  if (!is_contiguous(op.src_desc, 0) || !is_contiguous(op.dst_desc, 0) || !is_plain(op.count_desc))
    return {};
  return [size = int64_t{op.src_desc.dims[0]}](const Args& args) {
    const uint8_t* flags = args.get<uint8_t>(PS_ARG_SRC);
    int64_t *positions = args.get<int64_t>(PS_ARG_DST), count = 0;
    for (int64_t i = 0, end = size; i < end; ++i) {
      positions[count] = i;
      count += flags[i] != 0;
    }
    std::fill(positions + count, positions + size, -1);
    *args.get<int64_t>(PS_ARG_DST_1) = count;
  };
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.dst_desc, &op.count_desc});
  return [op](const Args& args) {
    const Tensor flags(args, PS_ARG_SRC, op.src_desc), positions(args, PS_ARG_DST, op.dst_desc);
    int64_t count = 0;
    for (int64_t i = 0; i < op.src_desc.dims[0]; ++i) {
      positions.set({i}, int64_t{-1});
      if (flags.at({i}) != 0) positions.set({count++}, i);
    }
    Tensor(args, PS_ARG_DST_1, op.count_desc).set({}, count);
  };
}

const Registration kFamily({
    .kind = ps_nonzero,
    .op_query = ps_query_nonzero_d,
    .op_size = sizeof(Op),
    .data_types = {ps_boolean},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"scan", by_scan}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
