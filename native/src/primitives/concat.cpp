#include "primitives/private_descs.h"
#include "primitives/reference.h"
#include "tensor/copy.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

using Op = JoinDesc;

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

const Op& resolved_op(Request& request) {
  resolve_joined(request, joined_shape(request));
  return request.op<Op>();
}

Runner vectorised(Request& request, const Kernels& kernels) {
  const Op& op = resolved_op(request);
  std::vector<std::pair<Copy, int64_t>> copies;  // with each one's byte offset in dst
  Shape origin(op.dst.ndims);
  for (const Desc& source : request.sources) {
    const auto part = window_of(op.dst, shape(source), origin);
    if (!part || !Copy::supports(source, *part)) return {};
    const int64_t offset = offset_along(op.dst, op.axis, origin[op.axis]);
    copies.emplace_back(Copy(kernels, source, *part), offset * size_of(op.dst.data_type));
    origin[op.axis] += source.dims[op.axis];
  }
  return [copies, threads = request.threads](const Args& args) {
    int role = PS_ARG_MULTIPLE_SRC;
    for (const auto& [copy, offset] : copies) {
      copy.run(threads, args.get<void>(role++), args.get<std::byte>(PS_ARG_DST) + offset);
    }
  };
}

Runner reference(Request& request, const Kernels&) {
  return [op = resolved_op(request), sources = request.sources,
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

const Registration kFamily({
    .kind = ps_concat,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::dst>,
    .data_types = kStoredTypes,
    .check = check_op,
    .arguments = joined_arguments,
    .describe = describe_joined,
    .implementations = {{"simd", vectorised, kTranspose}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
