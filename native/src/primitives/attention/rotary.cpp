// Rotary position embedding.
#include "kernels/attention.h"
#include "primitives/reference.h"
#include "tensor/layout.h"
#include "tensor/loop_nest.h"

namespace primserve {
namespace {

using Op = ps_rotary_embedding_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &angles = op.angles_desc, &dst = op.dst_desc;
  check(src, "src");
  check(angles, "angles");
  check(dst, "dst");
  require(all_f32({&src, &angles, &dst}), "a rotary embedding takes f32");
  require(shape(dst) == shape(src), "src ", src, " and dst ", dst, " differ in shape");
  const int last = src.ndims - 1;
  require(angles.ndims == src.ndims && broadcasts_to(collapsed(angles, last), src) &&
              angles.dims[last] <= src.dims[last] / 2,
          "angles ", angles, " do not suit src ", src);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc},
          {PS_ARG_SRC_1, op.angles_desc},
          {PS_ARG_SRC_2, op.angles_desc},
          {PS_ARG_DST, op.dst_desc, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fsrc:", format_name(op.src_desc), " fdst:", format_name(op.dst_desc),
              ",interleaved:", op.interleaved, ",", shape_text(op.src_desc), ":",
              shape_text(op.angles_desc));
}

const Op& resolved_op(Request& request) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.angles_desc, &op.dst_desc});
  return op;
}

Runner vectorised(Request& request, const Kernels& kernels) {
  const Op& op = resolved_op(request);
  const int last = op.src_desc.ndims - 1;
  std::vector<Desc> rows;
  for (const Desc& desc : {op.dst_desc, op.src_desc, op.angles_desc}) {
    if (!is_contiguous(desc, last)) return {};
    rows.push_back(collapsed(desc, last));
  }
  LoopNest nest = LoopNest::over(rows);
  const LoopNest::Loop inner = nest.take_innermost();
  const Rotation rotation = {.size = op.src_desc.dims[last],
                             .pairs = op.angles_desc.dims[last],
                             .interleaved = op.interleaved != 0,
                             .src_stride = inner.strides[1],
                             .angle_stride = inner.strides[2],
                             .dst_stride = inner.strides[0]};
  return [=, rotate = kernels.attention->rotate, threads = request.threads](const Args& args) {
    const float *src = args.get(PS_ARG_SRC), *cos = args.get(PS_ARG_SRC_1),
                *sin = args.get(PS_ARG_SRC_2);
    float* dst = args.get(PS_ARG_DST);
    nest.for_each_chunk(threads, inner, ceil_div(kChunkInL1, rotation.size), rotation.size,
                        [&](const Offsets& at, int64_t count) {
                          rotate(rotation, count, src + at[1], cos + at[2], sin + at[2],
                                 dst + at[0]);
                        });
  };
}

Runner reference(Request& request, const Kernels&) {
  return [op = resolved_op(request), threads = request.threads](const Args& args) {
    const Tensor src(args, PS_ARG_SRC, op.src_desc), dst(args, PS_ARG_DST, op.dst_desc);
    const Tensor cos(args, PS_ARG_SRC_1, op.angles_desc), sin(args, PS_ARG_SRC_2, op.angles_desc);
    const int last = op.src_desc.ndims - 1, pairs = op.angles_desc.dims[last];
    for_each_index(threads, collapsed(op.dst_desc, last), [&](Index at) {
      for (at[last] = 0; at[last] < pairs; ++at[last]) {
        Index first = at, second = at;
        first[last] *= op.interleaved ? 2 : 1;
        second[last] = first[last] + (op.interleaved ? 1 : pairs);
        const double x = src.at(first), y = src.at(second);
        dst.set(first, x * cos.at(at) - y * sin.at(at));
        dst.set(second, y * cos.at(at) + x * sin.at(at));
      }
      for (at[last] = 2 * pairs; at[last] < op.src_desc.dims[last]; ++at[last])
        dst.copy(at, src, at);
    });
  };
}

const Registration kFamily({
    .kind = ps_rotary_embedding,
    .op_query = ps_query_rotary_embedding_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::src_desc, &Op::angles_desc, &Op::dst_desc>,
    .data_types = {ps_f32},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
