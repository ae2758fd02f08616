#include "kernels/elementwise.h"
#include "primitives/indices.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_scatter_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &data = op.data_desc, &indices = op.indices_desc, &updates = op.updates_desc;
  if (op.alg_kind != ps_alg_kind_undef) check_algorithm(ps_scatter, op.alg_kind);
  check(data, "src");
  check_indices(indices);
  check(updates, "updates");
  require(indices.ndims == 1 && shape(collapsed(updates, 0)) == shape(collapsed(data, 0)) &&
              updates.dims[0] == indices.dims[0] && updates.data_type == data.data_type,
          "updates ", updates, " do not suit src ", data, " and indices ", indices);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.data_desc},
          {PS_ARG_SRC_1, op.indices_desc},
          {PS_ARG_SRC_2, op.updates_desc},
          {PS_ARG_DST, op.data_desc, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fdata:", format_name(op.data_desc), ",alg:", ps_alg_kind2str(op.alg_kind), ",",
              shape_text(op.data_desc), ":", shape_text(op.updates_desc));
}

// The row that update i goes to.
int64_t target_row(const Op& op, const Args& args, int64_t i) {
  const int64_t index = Tensor(args, PS_ARG_SRC_1, op.indices_desc).at<int64_t>({i});
  check_index(index, op.data_desc.dims[0]);
  return index < 0 ? index + op.data_desc.dims[0] : index;
}

template <class Integer>
void scatter_rows(const Op& op, const Kernels* kernels, const Args& args) {
  const Integer* indices = args.get<Integer>(PS_ARG_SRC_1);
  const std::byte* updates = args.get<std::byte>(PS_ARG_SRC_2);
  std::byte* dst = args.get<std::byte>(PS_ARG_DST);
  const int64_t count = op.indices_desc.dims[0], size = op.data_desc.dims[0];
  const int64_t length = element_count(op.data_desc, 1);
  check_all(indices, count, size);
  with_row_size(length * size_of(op.data_desc.data_type), [&](auto bytes) {
    std::memmove(dst, args.get<void>(PS_ARG_SRC), bytes * size);
    for (int64_t i = 0; i < count; ++i) {
      std::byte* row = dst + row_of(indices[i], size) * bytes;
      if (op.alg_kind == ps_alg_kind_undef) {
        std::memcpy(row, updates + i * bytes, bytes);
        continue;
      }
      float* y = reinterpret_cast<float*>(row);
      const float* update = reinterpret_cast<const float*>(updates + i * bytes);
      if (length == 1) {
        *y = binary_value(op.alg_kind, *y, *update);
      } else {
        kernels->elementwise->binary(op.alg_kind, {y, true}, {update, true}, y, length);
      }
    }
  });
}

Runner by_rows(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  for (Desc* desc : {&op.data_desc, &op.indices_desc, &op.updates_desc}) {
    if (!resolve_layout(*desc, row_major(desc->ndims))) return {};
  }
  if (op.alg_kind != ps_alg_kind_undef && op.data_desc.data_type != ps_f32) return {};
  return std::bind_front(
      op.indices_desc.data_type == ps_s32 ? scatter_rows<int32_t> : scatter_rows<int64_t>, op,
      &kernels);
}

template <class Number>
void scatter_elements(const Op& op, const Args& args) {
  const Tensor x(args, PS_ARG_SRC, op.data_desc), y(args, PS_ARG_DST, op.data_desc);
  const Tensor updates(args, PS_ARG_SRC_2, op.updates_desc);
  for_each_index(1, op.data_desc, [&](const Index& at) { y.copy(at, x, at); });
  for (int64_t i = 0; i < element_count(op.updates_desc); ++i) {
    Index at = unravel(op.updates_desc, i);
    const Number update = updates.at<Number>(at);
    at[0] = target_row(op, args, at[0]);
    y.set(at, op.alg_kind ? binary_value(op.alg_kind, y.at<Number>(at), update) : update);
  }
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.data_desc, &op.indices_desc, &op.updates_desc});
  const auto scatter =
      with_number(op.data_desc.data_type, []<class T>(T) { return &scatter_elements<T>; });
  return std::bind_front(scatter, op);
}

const Registration kFamily({
    .kind = ps_scatter,
    .op_query = ps_query_scatter_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::data_desc, &Op::indices_desc, &Op::updates_desc>,
    .algorithms = {ps_binary_add, ps_binary_mul, ps_binary_max, ps_binary_min},
    .data_types = kAllTypes,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"rows", by_rows}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
