// What the forward and backward passes of a recurrent layer share.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/rnn.h"
#include "platform/thread_pool.h"
#include "primitives/rnn/operands.h"

namespace primserve {

// Inside, every matrix has its rows in the order of its direction's steps.
class RnnPass : protected RnnShape {
 protected:
  using Op = ps_rnn_desc_t;

  RnnPass(Request& request, const Kernels& kernels)
      : RnnShape(request.op<Op>()),
        op_(request.op<Op>()),
        kernels_(&kernels),
        threads_(request.threads),
        codes_(request.attr),
        rows_(steps * batch),
        layer_floats_(element_count(workspace(), 1)),
        input_weights_(request, kernels, PS_ARG_WEIGHTS_LAYER, op_.weights_layer_desc),
        state_weights_(request, kernels, PS_ARG_WEIGHTS_ITER, op_.weights_iter_desc),
        input_(request.reserve_scratch(
            element_count(row_major_desc({directions, steps, batch, padded(inputs)})))) {}

  Matrices records(float* data) const {
    return {data, record, layer_floats_ / directions, channels};
  }
  Matrices outputs(const Matrices& records) const { return records.from(batch).field(hidden); }
  Matrices input(const Args& args) const {
    return {args.scratch(input_), padded(inputs), rows_ * padded(inputs), 0};
  }
  RnnData data(const Args& args, int role, const Desc& desc) const {
    return {args, role, desc, codes_};
  }

  Cells cells(int64_t rows, int64_t cols, bool reset_only) const {
    return {cell,
            op_.cell_desc.activation_kind,
            reset_only,
            rows,
            cols,
            record,
            batch * record,
            channels,
            kept,
            hidden,
            is_int8(op_) ? codes_.scale : 0,
            codes_.shift};
  }

  // Readies the weights, and returns src_layer.
  Matrices begin(const Args& args) const {
    input_weights_.prepare(args, threads_);
    state_weights_.prepare(args, threads_);
    read_layer(data(args, PS_ARG_SRC_LAYER, op_.src_layer_desc), inputs, 0, input(args));
    return input(args);
  }

  // The second direction's channels begin at `second`.
  void read_layer(const RnnData& tensor, int64_t count, int64_t second, const Matrices& to) const {
    parallel_ranges(threads_, directions * rows_, count, [&](Range part, int) {
      for (int64_t i = part.begin; i < part.end; ++i) {
        const int64_t d = i / rows_, row = i % rows_;
        tensor.read({time(d, row / batch), row % batch, d * second}, to.at(d, row), count);
      }
    });
  }

  // Where the directions share their channels, the second is added to the first.
  void write_layer(const RnnData& tensor, int64_t count, int64_t second,
                   const Matrices& from) const {
    parallel_ranges(threads_, rows_, directions * count, [&](Range part, int) {
      for (int64_t i = part.begin; i < part.end; ++i) {
        const int64_t t = i / batch, n = i % batch;
        const auto row = [&](int64_t d) { return from.at(d, time(d, t) * batch + n); };
        if (directions == 1 || second) {
          for (int64_t d = 0; d < directions; ++d) tensor.write({t, n, d * second}, row(d), count);
          continue;
        }
        float sum[256];
        for (int64_t left = 0; left < count; left += std::size(sum)) {
          const int64_t size = std::min(count - left, std::ssize(sum));
          kernels_->elementwise->binary(ps_binary_add, {row(0) + left, true}, {row(1) + left, true},
                                        sum, size);
          tensor.write({t, n, left}, sum, size);
        }
      }
    });
  }

  // Calls body(its index in a tensor of states, its place) for each state in one step's records.
  template <class Body>
  void for_each_state(int64_t layer, const Matrices& at, Body body) const {
    parallel_ranges(threads_, directions * states * batch, state_width, [&](Range part, int) {
      for (int64_t i = part.begin; i < part.end; ++i) {
        const int64_t d = i / batch / states, state = i / batch % states, n = i % batch;
        body(Index{layer, d, state, n}, at.at(d, n) + field(state));
      }
    });
  }

  Op op_;
  const Kernels* kernels_;
  int threads_;
  Codes codes_;
  int64_t rows_, layer_floats_;
  RnnWeights input_weights_, state_weights_;
  int64_t input_;
};

Runner plan_rnn_backward(Request& request, const Kernels& kernels);

}  // namespace primserve
