#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_lrn_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check_forward(op.prop_kind);
  check_algorithm(ps_lrn, op.alg_kind);
  check(op.data_desc, "src");
  require(op.data_desc.ndims >= 2 && op.local_size >= 1, "LRN needs channels and a positive size");
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return describe_data(op.prop_kind, op.data_desc, join("alg:", ps_alg_kind2str(op.alg_kind)));
}

// Across channels that lie last, it is a sum pooling over squares, with the rest as its epilogue.
Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  const Desc& data = op.data_desc;
  if (!settle(op.data_desc, channels_last(data.ndims)) || !all_f32({&data})) return {};
  if (op.alg_kind != ps_lrn_across_channels) return {};
  const int64_t channels = data.dims[1],
                reach = std::min<int64_t>((op.local_size - 1) / 2, channels);
  const int64_t padded = round_up(channels + 2 * reach, kAlignment), tap_count = 2 * reach + 1;
  const int64_t tap_room = round_up(tap_count, kAlignment);
  const int64_t squares_at = request.reserve_scratch(padded * request.threads);
  const int64_t taps_at = request.reserve_scratch<Tap>(tap_room * request.threads);
  return [=, op = op, &kernels, threads = request.threads](const Args& args) {
    const float* src = args.get(PS_ARG_SRC);
    float* dst = args.get(PS_ARG_DST);
    Epilogue rest = {};
    rest.scale = 1;
    rest.step_count = 3;
    rest.steps[0] = {ps_eltwise_linear, op.lrn_alpha / float(op.local_size), op.lrn_k, 1, {}, 0};
    rest.steps[1] = {ps_eltwise_pow, 1, -op.lrn_beta, 1, {}, 0};
    rest.steps[2] = {ps_binary_mul, 0, 0, 1, {src, true}, channels};
    parallel_ranges(threads, element_count(op.data_desc) / channels, channels,
                    [&](Range pixels, int thread) {
                      float* squares = args.scratch(squares_at) + thread * padded;
                      Tap* taps = args.scratch<Tap>(taps_at) + thread * tap_room;
                      std::fill_n(squares, padded, 0.f);
                      for (int64_t tap = 0; tap < tap_count; ++tap)
                        taps[tap] = {squares + tap, nullptr};
                      for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
                        kernels.eltwise({ps_eltwise_square, 0, 0, 1, {}, 0}, src + pixel * channels,
                                        squares + reach, channels);
                        kernels.pool_sum({taps,
                                          tap_count,
                                          0,
                                          1,
                                          channels,
                                          {dst + pixel * channels, channels, &rest, pixel, 0}});
                      }
                    });
  };
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  settle_row_major({&op.data_desc});
  return [op, threads = request.threads](const Args& args) {
    const Desc& data = op.data_desc;
    const Tensor x(args, PS_ARG_SRC, data), y(args, PS_ARG_DST, data);
    const int64_t reach = (op.local_size - 1) / 2;
    const Range axes = op.alg_kind == ps_lrn_across_channels ? Range{1, 2} : Range{2, data.ndims};
    for_each_index(threads, data, [&](const Index& centre) {
      Index corner = centre;
      Desc window = data;
      std::fill_n(window.dims, data.ndims, 1);
      for (int64_t axis = axes.begin; axis < axes.end; ++axis) {
        corner[axis] = std::max<int64_t>(centre[axis] - reach, 0);
        window.dims[axis] =
            int(std::min<int64_t>(centre[axis] + reach + 1, data.dims[axis]) - corner[axis]);
      }
      double sum = 0;
      for_each_index(1, window, [&](Index at) {
        std::ranges::transform(at, corner, at.begin(), std::plus());
        sum += x.at(at) * x.at(at);
      });
      const double mean = sum / std::pow(op.local_size, axes.size());
      y.set(centre, x.at(centre) * std::pow(op.lrn_k + op.lrn_alpha * mean, -op.lrn_beta));
    });
  };
}

const Listed kFamily({
    .kind = ps_lrn,
    .op_query = ps_query_lrn_d,
    .op_size = sizeof(Op),
    .algorithms = {ps_lrn_across_channels, ps_lrn_within_channel},
    .data_types = {ps_f32},
    .attributes = 0,
    .check = check_op,
    .arguments = data_arguments<Op>,
    .describe = describe,
    .implementations = {{"simd", vectorised}, {"ref", reference}},
});

}  // namespace
}  // namespace primserve

ps_status_t ps_lrn_forward_desc_init(ps_lrn_desc_t* lrn_desc, ps_prop_kind_t prop_kind,
                                     ps_alg_kind_t alg_kind, const ps_memory_desc_t* data_desc,
                                     int local_size, float alpha, float beta, float k) {
  using namespace primserve;
  return guard([&] {
    init_op(lrn_desc,
            {ps_lrn, prop_kind, alg_kind, deref(data_desc), {}, local_size, alpha, beta, k});
  });
}
