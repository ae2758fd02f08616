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

Runner by_rows(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  for (Desc* desc : {&op.data_desc, &op.indices_desc, &op.updates_desc}) {
    if (!resolve_layout(*desc, row_major(desc->ndims))) return {};
  }
  if (op.alg_kind != ps_alg_kind_undef && op.data_desc.data_type != ps_f32) return {};
  return [op, &kernels](const Args& args) {
    const int64_t cols = element_count(op.data_desc, 1),
                  bytes = cols * size_of(op.data_desc.data_type);
    std::byte* dst = args.get<std::byte>(PS_ARG_DST);
    std::memmove(dst, args.get<void>(PS_ARG_SRC), bytes * op.data_desc.dims[0]);
    for (int64_t i = 0; i < op.indices_desc.dims[0]; ++i) {
      void* row = dst + target_row(op, args, i) * bytes;
      const void* update = args.get<std::byte>(PS_ARG_SRC_2) + i * bytes;
      if (op.alg_kind == ps_alg_kind_undef) {
        std::memcpy(row, update, bytes);
      } else {
        float* result = static_cast<float*>(row);
        kernels.binary(op.alg_kind, {result, true}, {static_cast<const float*>(update), true},
                       result, cols);
      }
    }
  };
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
