#include "drivers/blend.h"
#include "primitives/private_descs.h"
#include "primitives/reference.h"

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
  Blend blend{{}, settle_joined(request, shape(request.sources[0]))};
  for (const Desc& source : request.sources) {
    const int index = int(blend.terms.size());
    if (is_wide_integer(source) && is_wide_integer(blend.dst)) return {};
    blend.terms.push_back({PS_ARG_MULTIPLE_SRC + index, source, request.source_scales[index]});
  }
  return plan_blend(blend, request.threads);
}

Runner reference(Request& request, const Kernels&) {
  return [dst = settle_joined(request, shape(request.sources[0])), sources = request.sources,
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

const Listed kFamily({
    .kind = ps_sum,
    .op_query = ps_query_undef,
    .op_size = sizeof(Op),
    .algorithms = {},
    .data_types = kAllTypes,
    .attributes = 0,
    .check = check_op,
    .arguments = joined_arguments,
    .describe = describe_joined,
    .implementations = {{"simd", vectorised}, {"ref", reference}},
});

}  // namespace
}  // namespace primserve
