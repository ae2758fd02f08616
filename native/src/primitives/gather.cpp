#include "kernels/convert.h"
#include "primitives/indices.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_gather_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &src = op.src_desc, &indices = op.indices_desc, &dst = op.dst_desc;
  check(src, "src");
  indices.data_type == ps_u8 ? check(indices, "indices") : check_indices(indices);
  check(dst, "dst");
  check_axis(op.axis, src);
  Shape expected = shape(src);
  expected.insert(expected.erase(expected.begin() + op.axis), indices.dims,
                  indices.dims + indices.ndims);
  require(shape(dst) == expected && dst.data_type == src.data_type, "src ", src, " and indices ",
          indices, " do not give dst ", dst);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {
      {PS_ARG_SRC, op.src_desc}, {PS_ARG_SRC_1, op.indices_desc}, {PS_ARG_DST, op.dst_desc, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fsrc:", format_name(op.src_desc), " fdst:", format_name(op.dst_desc),
              ",axis:", op.axis, ",", shape_text(op.src_desc), ":", shape_text(op.indices_desc));
}

template <class Integer>
void gather_rows(const Op& op, int threads, const Args& args) {
  const Integer* indices = args.get<Integer>(PS_ARG_SRC_1);
  const std::byte* src = args.get<std::byte>(PS_ARG_SRC);
  std::byte* dst = args.get<std::byte>(PS_ARG_DST);
  const int64_t count = element_count(op.indices_desc), size = op.src_desc.dims[op.axis];
  const int64_t length = element_count(op.src_desc, op.axis + 1);
  const int64_t bytes = length * size_of(op.src_desc.data_type);
  check_all(indices, count, size);
  parallel_ranges(
      threads, element_count(op.src_desc, 0, op.axis) * count, length, [&](Range rows, int) {
        with_row_size(bytes, [=](auto bytes) {
          const std::byte* table = src + rows.begin / count * size * bytes;
          for (int64_t row = rows.begin, i = row % count; row < rows.end; ++row) {
            std::memcpy(dst + row * bytes, table + row_of(indices[i], size) * bytes, bytes);
            if (++i == count) i = 0, table += size * bytes;
          }
        });
      });
}

// No index can be outside such a table.
Runner look_up_bytes(const Kernels& kernels, int64_t count, int threads) {
  return [=, &kernels](const Args& args) {
    parallel_ranges(threads, ceil_div(count, kAlignment), kAlignment / 4, [&](Range lines, int) {
      const int64_t first = lines.begin * kAlignment, end = std::min(count, lines.end * kAlignment);
      kernels.convert->look_up_bytes(args.get<uint8_t>(PS_ARG_SRC),
                                     args.get<uint8_t>(PS_ARG_SRC_1) + first,
                                     args.get<uint8_t>(PS_ARG_DST) + first, end - first);
    });
  };
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  for (Desc* desc : {&op.src_desc, &op.indices_desc, &op.dst_desc}) {
    if (!resolve_layout(*desc, row_major(desc->ndims))) return {};
  }
  if (op.indices_desc.data_type == ps_u8) {
    const bool is_table_of_bytes =
        shape(op.src_desc) == Shape{256} && size_of(op.src_desc.data_type) == 1;
    return is_table_of_bytes ? look_up_bytes(kernels, element_count(op.dst_desc), request.threads)
                             : std::bind_front(gather_rows<uint8_t>, op, request.threads);
  }
  return std::bind_front(
      op.indices_desc.data_type == ps_s32 ? gather_rows<int32_t> : gather_rows<int64_t>, op,
      request.threads);
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.indices_desc, &op.dst_desc});
  return [op, threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.src_desc), y(args, PS_ARG_DST, op.dst_desc);
    const Tensor indices(args, PS_ARG_SRC_1, op.indices_desc);
    const int64_t size = op.src_desc.dims[op.axis];
    const int rank = op.indices_desc.ndims;
    for (int64_t i = 0; i < element_count(op.indices_desc); ++i) {
      check_index(indices.at<int64_t>(unravel(op.indices_desc, i)), size);
    }
    for_each_index(threads, op.dst_desc, [&](const Index& out) {
      Index which = {}, in = out;
      std::copy_n(out.begin() + op.axis, rank, which.begin());
      std::copy(out.begin() + op.axis + rank, out.end(), in.begin() + op.axis + 1);
      in[op.axis] = (indices.at<int64_t>(which) + size) % size;
      y.copy(out, x, in);
    });
  };
}

const Registration kFamily({
    .kind = ps_gather,
    .op_query = ps_query_gather_d,
    .op_size = sizeof(Op),
    .data_types = kStoredTypes,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"rows", vectorised}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
