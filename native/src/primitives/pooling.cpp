#include "drivers/epilogue.h"
#include "drivers/window.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_pooling_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check_forward(op.prop_kind);
  check_algorithm(ps_pooling, op.alg_kind);
  check(op.src_desc, "src");
  check(op.dst_desc, "dst");
  Window{op, op.kernel};
  require(op.src_desc.dims[1] == op.dst_desc.dims[1], "src ", op.src_desc, " and dst ", op.dst_desc,
          " differ in channels");
}

// Training remembers which tap of each window won.
Desc workspace(const Op& op) {
  if (op.prop_kind != ps_forward_training || op.alg_kind != ps_pooling_max) return {};
  return row_major_desc(shape(op.dst_desc), Window(op, op.kernel).volume() < 256 ? ps_u8 : ps_s32);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc},
          {PS_ARG_DST, op.dst_desc, true},
          {PS_ARG_WORKSPACE, workspace(op), true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join(ps_prop_kind2str(op.prop_kind), ",fdata:", format_name(op.src_desc),
              " fws:", format_name(workspace(op)), ",alg:", ps_alg_kind2str(op.alg_kind), ",mb",
              op.src_desc.dims[0], "ic", op.src_desc.dims[1],
              Window(op, op.kernel).describe(false));
}

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  settle(op.src_desc, channels_last(op.src_desc.ndims));
  settle(op.dst_desc, channels_last(op.dst_desc.ndims));
  const auto dst_stride = row_stride(op.dst_desc, op.dst_desc, 1);
  if (!dst_stride || !is_contiguous(op.src_desc, 1) || !is_contiguous(op.dst_desc, 1)) return {};
  if (!all_f32({&op.src_desc, &op.dst_desc}) || present(workspace(op))) return {};
  const Window window(op, op.kernel);
  return [windows = ChannelWindows(request, window, op.src_desc.dims[1]), volume = window.volume(),
          alg = op.alg_kind, dst_stride, &kernels](const Args& args) {
    const Output out{args.get(PS_ARG_DST), *dst_stride, nullptr, 0, 0};
    if (alg == ps_pooling_max) return windows.run(args, nullptr, out, kernels.pool_max);
    const auto average = [&](WindowRun& run) {
      const int64_t cells = alg == ps_pooling_avg_include_padding ? volume : run.tap_count;
      Epilogue divide = {};
      divide.scale = 1 / float(std::max<int64_t>(cells, 1));
      run.out.epilogue = &divide;
      kernels.pool_sum(run);
    };
    windows.run(args, nullptr, out, std::cref(average));
  };
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  settle_row_major({&op.src_desc});
  settle(op.dst_desc, order_of(op.src_desc), block_of(op.src_desc));
  return [op, window = Window(op, op.kernel), winners = workspace(op),
          threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.src_desc), y(args, PS_ARG_DST, op.dst_desc);
    for_each_index(threads, op.dst_desc, [&](const Index& out) {
      double sum = 0, best = -INFINITY;
      int64_t cells = 0, winner = 0;
      window.for_each_tap(out, [&](const Index& in, const Index& tap) {
        const double value = x.at(in);
        sum += value;
        if (cells++ > 0 && (value <= best || best != best)) return;
        best = value;
        winner = 0;
        for (int i = 0; i < window.rank; ++i) winner = winner * op.kernel[i] + tap[2 + i];
      });
      if (op.alg_kind == ps_pooling_avg_include_padding) cells = window.volume();
      y.set(out, op.alg_kind == ps_pooling_max ? best : sum / double(std::max<int64_t>(cells, 1)));
      if (present(winners)) Tensor(args, PS_ARG_WORKSPACE, winners).set(out, winner);
    });
  };
}

const Listed kFamily({
    .kind = ps_pooling,
    .op_query = ps_query_pooling_d,
    .op_size = sizeof(Op),
    .algorithms = {ps_pooling_max, ps_pooling_avg_include_padding, ps_pooling_avg_exclude_padding},
    .data_types = {ps_f32},
    .attributes = 0,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised}, {"ref", reference}},
});

}  // namespace
}  // namespace primserve

ps_status_t ps_pooling_forward_desc_init(ps_pooling_desc_t* pool_desc, ps_prop_kind_t prop_kind,
                                         ps_alg_kind_t alg_kind, const ps_memory_desc_t* src_desc,
                                         const ps_memory_desc_t* dst_desc, const ps_dims_t strides,
                                         const ps_dims_t kernel, const ps_dims_t padding_l,
                                         const ps_dims_t padding_r,
                                         ps_padding_kind_t padding_kind) {
  return ps_dilated_pooling_forward_desc_init(pool_desc, prop_kind, alg_kind, src_desc, dst_desc,
                                              strides, kernel, nullptr, padding_l, padding_r,
                                              padding_kind);
}

ps_status_t ps_dilated_pooling_forward_desc_init(
    ps_pooling_desc_t* pool_desc, ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
    const ps_memory_desc_t* src_desc, const ps_memory_desc_t* dst_desc, const ps_dims_t strides,
    const ps_dims_t kernel, const ps_dims_t dilates, const ps_dims_t padding_l,
    const ps_dims_t padding_r, ps_padding_kind_t padding_kind) {
  using namespace primserve;
  return guard([&] {
    Op op = {};
    op.primitive_kind = ps_pooling;
    op.prop_kind = prop_kind;
    op.alg_kind = alg_kind;
    op.src_desc = deref(src_desc);
    op.dst_desc = deref(dst_desc);
    op.padding_kind = padding_kind;
    op.accum_data_type = src_desc->data_type == ps_f32 ? ps_f32 : ps_s32;
    set_window(op, strides, dilates, padding_l, padding_r);
    std::copy_n(&deref(kernel), src_desc->ndims - 2, op.kernel);
    init_op(pool_desc, op);
  });
}
