#include "primitives/private_descs.h"
#include "primitives/reference.h"
#include "tensor/scaled_sum.h"

namespace primserve {
namespace {

using Op = JoinDesc;

void check_op(const Request& request) {
  const Desc& dst = request.op<Op>().dst;
  for (const Desc& source : request.sources) {
    check(source, "an input");
    require(shape(source) == shape(request.sources[0]), "cannot add ", request.sources[0], " and ",
            source);
  }
  if (!present(dst)) return;
  check(dst, "dst");
  require(shape(dst) == shape(request.sources[0]), "the inputs differ in shape from dst ", dst);
}

Runner vectorised(Request& request, const Kernels&) {
  ScaledSum sum{{}, resolve_joined(request, shape(request.sources[0]))};
  for (const Desc& source : request.sources) {
    const int index = int(sum.terms.size());
    if (is_wider_than_f32(source) && is_wider_than_f32(sum.dst)) return {};
    sum.terms.push_back({PS_ARG_MULTIPLE_SRC + index, source, request.source_scales[index]});
  }
  return plan_scaled_sum(sum, request.threads);
}

Runner reference(Request& request, const Kernels&) {
  return [dst = resolve_joined(request, shape(request.sources[0])), sources = request.sources,
          scales = request.source_scales, threads = request.threads](const Args& args) {
    const Tensor y(args, PS_ARG_DST, dst);
    for_each_index(threads, dst, [&](const Index& at) {
      double sum = 0;
      for (int i = 0; i < int(sources.size()); ++i) {
        sum += scales[i] * Tensor(args, PS_ARG_MULTIPLE_SRC + i, sources[i]).at(at);
      }
      y.set(at, sum);
    });
  };
}

const Registration kFamily({
    .kind = ps_sum,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::dst>,
    .data_types = kAllTypes,
    .check = check_op,
    .arguments = joined_arguments,
    .describe = describe_joined,
    .implementations = {{"simd", vectorised}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
