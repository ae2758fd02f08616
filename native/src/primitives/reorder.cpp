#include "drivers/copy.h"
#include "primitives/private_descs.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ReorderDesc;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check(op.src, "src");
  check(op.dst, "dst");
  require(shape(op.src) == shape(op.dst), "src ", op.src, " and dst ", op.dst, " differ in shape");
}

std::vector<Argument> arguments(const Request& request) {
  return {{PS_ARG_FROM, request.op<Op>().src}, {PS_ARG_TO, request.op<Op>().dst, true}};
}

Runner vectorised(Request& request, const Kernels& kernels) {
  const Op& op = request.op<Op>();
  if (!request.attr.leaves_values() || !Copy::supports(op.src, op.dst)) return {};
  return [copy = Copy(kernels, op.src, op.dst), threads = request.threads](const Args& args) {
    copy.run(threads, args.get<void>(PS_ARG_FROM), args.get<void>(PS_ARG_TO));
  };
}

Runner reference(Request& request, const Kernels&) {
  return [op = request.op<Op>(), attr = request.attr, threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_FROM, op.src), y(args, PS_ARG_TO, op.dst);
    if (attr.leaves_values()) {
      for_each_index(threads, op.dst, [&](const Index& at) { y.copy(at, x, at); });
    } else {
      write_results(args, attr, threads, op.dst, [&](const Index& at) { return x.at(at); });
    }
    clear_padding(op.dst, args.get<void>(PS_ARG_TO));
  };
}

const Listed kFamily({
    .kind = ps_reorder,
    .op_query = ps_query_undef,
    .op_size = sizeof(Op),
    .algorithms = {},
    .data_types = kAllTypes,
    .attributes = kScalesAndPostOps,
    .check = check_op,
    .arguments = arguments,
    .describe = [](const Request& r) { return describe_copy(r.op<Op>().src, r.op<Op>().dst, 1); },
    .implementations = {{"simd", vectorised}, {"ref", reference}},
});

}  // namespace
}  // namespace primserve
