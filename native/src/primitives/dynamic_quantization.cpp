#include "kernels/convert.h"
#include "primitives/reference.h"
#include "tensor/loop_nest.h"

namespace primserve {
namespace {

using Op = ps_dynamic_quantization_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &dst = op.dst_desc, &scales = op.scales_desc;
  check(src, "src");
  check(dst, "dst");
  check(scales, "scales");
  require(all_f32({&src, &scales}) && dst.data_type == ps_u8 && shape(dst) == shape(src) &&
              broadcasts_to(scales, src),
          "expected f32 src and scales that broadcast to it, and u8 dst of its shape, got ", src,
          ", ", scales, " and ", dst);
}

Desc zero_points_of(const Op& op) {
  Desc desc = op.scales_desc;
  desc.data_type = ps_u8;
  return desc;
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc},
          {PS_ARG_DST, op.dst_desc, true},
          {PS_ARG_DST_1, op.scales_desc, true},
          {PS_ARG_DST_2, zero_points_of(op), true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fsrc:", format_name(op.src_desc), " fdst:", format_name(op.dst_desc), ",,",
              shape_text(op.src_desc), ":", shape_text(op.scales_desc));
}

// It always includes 0, so that 0 is exact. A NaN spreads to the scale, and from there to results.
struct Span {
  void include(float least, float most) {
    low = binary_value(ps_binary_min, low, least);
    high = binary_value(ps_binary_max, high, most);
  }

  Conversion conversion() const {
    const float step = (high - low) / 255, scale = step == 0 ? 1 : step;
    return {ps_u8, scale, convert<uint8_t>(-low / scale), false};
  }

  float low = 0, high = 0;
};

Span span_of(const Kernels& kernels, const float* values, Range part) {
  Span span;
  kernels.convert->find_range(values + part.begin, part.size(), &span.low, &span.high);
  return span;
}

// Each scale belongs to one stretch of memory: a row, a sample, or all of it.
Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc});
  const Order order = order_of(op.src_desc);
  if (!is_dense(op.src_desc) || !resolve_layout(op.dst_desc, order) ||
      !resolve_layout(op.scales_desc, order))
    return {};
  int64_t length = 1;
  for (int axis : order) {
    if (op.scales_desc.dims[axis] == 1) length *= op.src_desc.dims[axis];
    if (op.scales_desc.dims[axis] != 1 && length != 1) return {};
  }
  return [length, count = element_count(op.scales_desc), threads = request.threads, &kernels,
          spans = request.reserve_scratch<Span>(request.threads)](const Args& args) {
    const float* src = args.get(PS_ARG_SRC);
    uint8_t* dst = args.get<uint8_t>(PS_ARG_DST);
    const auto record = [&](int64_t index, const Span& span) {
      const Conversion how = span.conversion();
      args.get(PS_ARG_DST_1)[index] = how.scale;
      args.get<uint8_t>(PS_ARG_DST_2)[index] = uint8_t(how.zero);
      return how;
    };
    const auto quantize = [&](const Conversion& how, Range part) {
      kernels.convert->to_integers(how, src + part.begin, dst + part.begin, part.size());
    };
    if (count != 1) {
      return parallel_ranges(threads, count, length, [&](Range rows, int) {
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          const Range part{row * length, (row + 1) * length};
          quantize(record(row, span_of(kernels, src, part)), part);
        }
      });
    }
    const int parts = threads_for(threads, length);
    Span whole, *partial = args.scratch<Span>(spans);
    parallel_for(parts, parts, [&](int64_t i, int) {
      partial[i] = span_of(kernels, src, split(length, parts, i));
    });
    for (int i = 0; i < parts; ++i) whole.include(partial[i].low, partial[i].high);
    const Conversion how = record(0, whole);
    parallel_for(parts, parts, [&](int64_t i, int) { quantize(how, split(length, parts, i)); });
  };
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.dst_desc, &op.scales_desc});
  return [op, zero_points = zero_points_of(op), threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.src_desc), y(args, PS_ARG_DST, op.dst_desc);
    const Desc members = sharing(op.src_desc, op.scales_desc);
    for_each_index(threads, op.scales_desc, [&](const Index& own) {
      const auto each_element = [&](auto body) {
        for_each_in_box(own, members, [&](const Index& at) { body(at, x.at<float>(at)); });
      };
      Span span;
      each_element([&](const Index&, float value) { span.include(value, value); });
      const Conversion how = span.conversion();
      Tensor(args, PS_ARG_DST_1, op.scales_desc).set(own, how.scale);
      Tensor(args, PS_ARG_DST_2, zero_points).set(own, how.zero);
      each_element([&](const Index& at, float value) {
        y.set(at, convert<int32_t>(value / how.scale) + int64_t{how.zero});
      });
    });
  };
}

const Registration kFamily({
    .kind = ps_dynamic_quantization,
    .op_query = ps_query_dynamic_quantization_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::src_desc, &Op::dst_desc, &Op::scales_desc>,
    .data_types = {ps_f32, ps_u8},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
