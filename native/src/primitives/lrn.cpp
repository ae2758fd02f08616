#include <optional>

#include "kernels/elementwise.h"
#include "kernels/window.h"
#include "primitives/layer.h"
#include "tensor/loop_nest.h"
#include "tensor/stencil.h"

namespace primserve {
namespace {

using Op = ps_lrn_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  check_layer(op.prop_kind, op.data_desc, op.diff_data_desc);
  check_algorithm(ps_lrn, op.alg_kind);
  require(op.data_desc.ndims >= 2 && op.local_size >= 1, "LRN needs channels and a positive size");
}

std::vector<Argument> arguments(const Request& request) {
  return layer_arguments(request.op<Op>().data_desc, request.op<Op>().diff_data_desc);
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return describe_data(op.prop_kind, op.data_desc, join("alg:", ps_alg_kind2str(op.alg_kind)),
                       op.diff_data_desc);
}

Range window_axes(const Op& op) {
  return op.alg_kind == ps_lrn_across_channels ? Range{1, 2} : Range{2, op.data_desc.ndims};
}

Range window_along(const Op& op, int64_t axis, int64_t centre) {
  const int64_t reach = (op.local_size - 1) / 2;
  return {std::max<int64_t>(centre - reach, 0),
          std::min<int64_t>(centre + reach + 1, op.data_desc.dims[axis])};
}

// What multiplies a window's sum of squares.
double weight(const Op& op) {
  return op.lrn_alpha / std::pow(op.local_size, window_axes(op).size());
}

PostOpArgs unary(ps_alg_kind_t alg, float alpha = 0, float beta = 0) {
  return {alg, alpha, beta, 1, {}, 0};
}

// With channels last, it is a sum pooling over squares, with the rest as its epilogue.
class Lrn {
 public:
  Lrn(Request& request, const Kernels& kernels)
      : op_(request.op<Op>()),
        kernels_(&kernels),
        threads_(request.threads),
        size_(element_count(op_.data_desc)),
        channels_(op_.data_desc.dims[1]) {
    if (op_.alg_kind == ps_lrn_across_channels) {
      reach_ = std::min<int64_t>((op_.local_size - 1) / 2, channels_);
      rows_ = {request, channels_ + 2 * reach_};
      taps_ = {request, 2 * reach_ + 1};
    } else {
      std::vector<AxisTaps> axes;
      for (int axis = 2; axis < op_.data_desc.ndims; ++axis) {
        AxisTaps& taps = axes.emplace_back(op_.data_desc.dims[axis]);
        for (int64_t centre = 0; centre < std::ssize(taps); ++centre) {
          const Range window = window_along(op_, axis, centre);
          for (int64_t at = window.begin; at < window.end; ++at) taps[centre].push_back({at, 1});
        }
      }
      within_.emplace(request, axes, op_.data_desc);
    }
    const bool backward = goes_backward(op_.prop_kind);
    terms_ = request.reserve_scratch(backward || within_ ? size_ : 0);
    direct_ = request.reserve_scratch(backward ? size_ : 0);
  }

  void operator()(const Args& args) const {
    const float* x = args.get(PS_ARG_SRC);
    const PostOpArgs base = unary(ps_eltwise_linear, float(weight(op_)), op_.lrn_k),
                     power = unary(ps_eltwise_pow, 1, -op_.lrn_beta),
                     times_x{ps_binary_mul, 0, 0, 1, {x, true}, channels_};
    if (!goes_backward(op_.prop_kind))
      return sum_windows(args, x, true, {base, power, times_x}, args.get(PS_ARG_DST));
    // dx = direct - 2 beta weight x sum(direct x / base), where direct = dy base^-beta.
    float *terms = args.scratch(terms_), *direct = args.scratch(direct_);
    const float* dy = args.get(PS_ARG_DIFF_DST);
    sum_windows(args, x, true, {base}, direct);
    for_each_chunk([&](int64_t at, int64_t count) {
      kernels_->elementwise->binary(ps_binary_div, {x + at, true}, {direct + at, true}, terms + at,
                                    count);
      kernels_->elementwise->eltwise(power, direct + at, direct + at, count);
      kernels_->elementwise->binary(ps_binary_mul, {direct + at, true}, {dy + at, true},
                                    direct + at, count);
      kernels_->elementwise->binary(ps_binary_mul, {direct + at, true}, {terms + at, true},
                                    terms + at, count);
    });
    sum_windows(args, terms, false,
                {unary(ps_eltwise_linear, float(-2 * op_.lrn_beta * weight(op_))),
                 times_x,
                 {ps_binary_add, 0, 0, 1, {direct, true}, channels_}},
                args.get(PS_ARG_DIFF_SRC));
  }

 private:
  template <class Body>
  void for_each_chunk(const Body& body) const {
    parallel_ranges(threads_, ceil_div(size_, kChunkInL1), kChunkInL1, [&](Range part, int) {
      for (int64_t at = part.begin * kChunkInL1; at < part.end * kChunkInL1; at += kChunkInL1)
        body(at, std::min(kChunkInL1, size_ - at));
    });
  }

  void sum_windows(const Args& args, const float* src, bool of_squares,
                   std::initializer_list<PostOpArgs> then, float* dst) const {
    Epilogue rest = {};
    rest.scale = 1;
    for (const PostOpArgs& step : then) rest.post_ops[rest.post_op_count++] = step;
    const PostOpArgs term = of_squares ? unary(ps_eltwise_square) : unary(ps_eltwise_linear, 1);
    if (within_) {
      float* terms = args.scratch(terms_);
      if (src != terms) {
        for_each_chunk([&](int64_t at, int64_t count) {
          kernels_->elementwise->eltwise(term, src + at, terms + at, count);
        });
      }
      return within_->weighted_sum(*kernels_, args, terms, {dst, channels_, &rest, 0, 0});
    }
    parallel_ranges(threads_, size_ / channels_, channels_, [&](Range pixels, int thread) {
      float* row = rows_.of(args, thread);
      Tap* taps = taps_.of(args, thread);
      std::fill_n(row, channels_ + 2 * reach_, 0.f);
      for (int64_t tap = 0; tap <= 2 * reach_; ++tap) taps[tap] = {row + tap, nullptr};
      for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
        kernels_->elementwise->eltwise(term, src + pixel * channels_, row + reach_, channels_);
        const Output out{dst + pixel * channels_, channels_, &rest, pixel, 0};
        kernels_->window->pool_sum({taps, 2 * reach_ + 1, 0, 1, channels_, out});
      }
    });
  }

  Op op_;
  const Kernels* kernels_;
  int threads_;
  int64_t size_, channels_;
  std::optional<Stencil> within_;
  int64_t reach_ = 0;
  PerThread<> rows_;  // across channels: a pixel, padded with zeros
  PerThread<Tap> taps_;
  int64_t terms_, direct_;  // whole tensors in the scratchpad
};

Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  const int rank = op.data_desc.ndims;
  const Order order = channels_last(rank);
  if (!resolve_layout(op.data_desc, order) || !resolve_layer(op.data_desc, op.diff_data_desc))
    return {};
  if (op.alg_kind == ps_lrn_within_channel && (rank < 3 || rank > 5)) return {};
  return Lrn(request, kernels);
}

template <class Term>
double window_sum(const Op& op, Index corner, const Term& term) {
  Desc box = op.data_desc;
  std::fill_n(box.dims, box.ndims, 1);
  for (int64_t axis = window_axes(op).begin; axis < window_axes(op).end; ++axis) {
    const Range window = window_along(op, axis, corner[axis]);
    corner[axis] = window.begin;
    box.dims[axis] = int(window.size());
  }
  double sum = 0;
  for_each_in_box(corner, box, [&](const Index& at) { sum += term(at); });
  return sum;
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_layer(op.data_desc, op.diff_data_desc);
  return [op, threads = request.threads](const Args& args) {
    const Desc &data = op.data_desc, &diff = op.diff_data_desc;
    const Tensor x(args, PS_ARG_SRC, data), y(args, PS_ARG_DST, data),
        dy(args, PS_ARG_DIFF_DST, diff), dx(args, PS_ARG_DIFF_SRC, diff);
    const double beta = op.lrn_beta;
    const auto base = [&](const Index& centre) {
      return op.lrn_k + weight(op) * window_sum(op, centre, [&](const Index& at) {
                          return x.at(at) * x.at(at);
                        });
    };
    for_each_index(threads, data, [&](const Index& centre) {
      const double factor = std::pow(base(centre), -beta);
      if (!present(diff)) return y.set(centre, x.at(centre) * factor);
      const double sum = window_sum(op, centre, [&](const Index& at) {
        return dy.at(at) * x.at(at) * std::pow(base(at), -beta - 1);
      });
      dx.set(centre, dy.at(centre) * factor - 2 * beta * weight(op) * x.at(centre) * sum);
    });
  };
}

const Registration kFamily({
    .kind = ps_lrn,
    .op_query = ps_query_lrn_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::data_desc, &Op::diff_data_desc>,
    .algorithms = {ps_lrn_across_channels, ps_lrn_within_channel},
    .data_types = {ps_f32},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"simd", vectorised}},
    .reference = reference,
    .prop_kinds = {ps_forward_training, ps_forward_inference, ps_backward_data},
});

}  // namespace
}  // namespace primserve
