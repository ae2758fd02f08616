#include "drivers/copy.h"
#include "primitives/private_descs.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ConcatDesc;

Shape joined_shape(const Request& request) {
  const int axis = request.op<Op>().axis;
  Shape joined = shape(request.sources[0]);
  joined[axis] = 0;
  for (const Desc& source : request.sources) joined[axis] += source.dims[axis];
  return joined;
}

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc& first = request.sources[0];
  require(request.sources.size() <= PS_ARG_POST_OP_SRC - PS_ARG_MULTIPLE_SRC, "too many inputs");
  check_axis(op.axis, first);
  for (const Desc& source : request.sources) {
    require(source.data_type == first.data_type &&
                shape(collapsed(source, op.axis)) == shape(collapsed(first, op.axis)),
            "cannot join ", first, " and ", source, " along axis ", op.axis);
  }
  if (!present(op.dst)) return;
  check(op.dst, "dst");
  require(shape(op.dst) == joined_shape(request), "the inputs do not add up to dst ", op.dst);
}

std::vector<Argument> arguments(const Request& request) {
  std::vector<Argument> list = {{PS_ARG_DST, request.op<Op>().dst, true}};
  int role = PS_ARG_MULTIPLE_SRC;
  for (const Desc& source : request.sources) list.push_back({role++, source});
  return list;
}

const Op& settled_op(Request& request) {
  Op& op = request.op<Op>();
  const Desc& first = request.sources[0];
  if (!present(op.dst)) op.dst = named_desc(joined_shape(request), first.data_type, ps_any);
  settle(op.dst, order_of(first), block_of(first));
  return op;
}

Runner vectorised(Request& request, const Kernels& kernels) {
  const Op& op = settled_op(request);
  if (!is_plain(op.dst)) return {};
  std::vector<std::pair<Copy, int64_t>> copies;  // with each one's byte offset in dst
  int64_t offset = 0;
  for (const Desc& source : request.sources) {
    Desc part = op.dst;
    part.dims[op.axis] = source.dims[op.axis];
    copies.emplace_back(Copy(kernels, source, part), offset);
    offset += source.dims[op.axis] * stride(op.dst, op.axis) * size_of(op.dst.data_type);
  }
  return [copies, threads = request.threads](const Args& args) {
    int role = PS_ARG_MULTIPLE_SRC;
    for (const auto& [copy, offset] : copies) {
      copy.run(threads, args.get<void>(role++), args.get<std::byte>(PS_ARG_DST) + offset);
    }
  };
}

Runner reference(Request& request, const Kernels&) {
  return [op = settled_op(request), sources = request.sources,
          threads = request.threads](const Args& args) {
    const Tensor y(args, PS_ARG_DST, op.dst);
    int role = PS_ARG_MULTIPLE_SRC;
    int64_t start = 0;
    for (const Desc& source : sources) {
      const Tensor x(args, role++, source);
      for_each_index(threads, source, [&](const Index& in) {
        Index out = in;
        out[op.axis] += start;
        y.copy(out, x, in);
      });
      start += source.dims[op.axis];
    }
  };
}

const Listed kFamily({
    .kind = ps_concat,
    .op_query = ps_query_undef,
    .op_size = sizeof(Op),
    .algorithms = {},
    .data_types = kAllTypes,
    .attributes = 0,
    .check = check_op,
    .arguments = arguments,
    .describe =
        [](const Request& r) {
          return describe_copy(r.sources[0], r.op<Op>().dst, r.sources.size());
        },
    .implementations = {{"simd", vectorised}, {"ref", reference}},
});

}  // namespace
}  // namespace primserve
