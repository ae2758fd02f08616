#include "kernels/gemm.h"
#include "kernels/rnn.h"
#include "primitives/rnn/pass.h"
#include "primitives/rnn/rnn.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

class Forward : RnnPass {
 public:
  Forward(Request& request, const Kernels& kernels)
      : RnnPass(request, kernels),
        is_training_(op_.prop_kind == ps_forward_training),
        records_(request.reserve_scratch(is_training_ ? 0 : layer_floats_)),
        panels_(ceil_div(channels, kernels.gemm->f32.nr)),
        // Reading a weight costs about as much as using it for one more sample.
        step_threads_(threads_for_macs(
            threads_, double(directions * gates * channels * state_inputs) * double(batch + 1))),
        parts_(even_parts(step_threads_, directions, 1, panels_)),
        sample_parts_(parts_ == 1                              ? 1
                      : parts_ * kernels.gemm->f32.mr <= batch ? parts_
                                                               : 0) {}

  void operator()(const Args& args) const {
    if (batch == 0) return;
    Matrices x = begin(args);
    for (int64_t layer = 0; layer < layers; ++layer) {
      // Without a workspace the layers share their records: each reads all its input first.
      const Matrices all = records(is_training_ ? args.get(PS_ARG_WORKSPACE) + layer * layer_floats_
                                                : args.scratch(records_));
      const Matrices bias = layer_of(op_.bias_desc, args.get(PS_ARG_BIAS), layer, 3, 2);
      read_states(args, layer, all);
      if (steps) {
        multiply(*kernels_, threads_,
                 {{0, directions}, {0, gates}, rows_, {0, channels}, inputs, false, bias}, x,
                 input_weights_.layer(args, layer), all.from(batch));
        recur(all, state_weights_.layer(args, layer), bias);
        x = outputs(all);
      }
      if (const RnnData last = data(args, PS_ARG_DST_ITER, op_.dst_iter_desc)) {
        for_each_state(layer, all.from(rows_),
                       [&](const Index& at, float* state) { last.write(at, state, channels); });
      }
    }
    write_layer(data(args, PS_ARG_DST_LAYER, op_.dst_layer_desc), channels, first_channel(1), x);
  }

 private:
  struct Part {
    int64_t direction;
    Range samples, cols;
  };

  void read_states(const Args& args, int64_t layer, const Matrices& to) const {
    const RnnData first = data(args, PS_ARG_SRC_ITER, op_.src_iter_desc);
    for_each_state(layer, to, [&](const Index& at, float* state) {
      std::fill_n(state, state_width, 0.f);
      if (first) first.read(at, state, state_inputs);
      if (!is_int8(op_) || at[2] != 0) return;
      for (int64_t i = 0; i < state_inputs; ++i) state[i] = codes_.value(codes_.code(state[i]));
    });
  }

  // Directions and samples are independent, so where there are enough of them a task takes some
  // through all steps, and its weights stay in its cache. Otherwise a task takes some channels
  // through all their gates, and threads synchronise once a step.
  void recur(const Matrices& all, const Matrices& weights, const Matrices& bias) const {
    const int first_stage = cell != ps_vanilla_gru;
    if (sample_parts_) {
      return parallel_for(step_threads_, directions * sample_parts_, [&](int64_t task, int) {
        const Part part = {
            task / sample_parts_, split(batch, sample_parts_, task % sample_parts_), {0, channels}};
        for (int64_t step = 0; step < steps; ++step) {
          for (int stage = first_stage; stage < 2; ++stage)
            advance(part, step, stage, all, weights, bias);
        }
      });
    }
    for (int64_t step = 0; step < steps; ++step) {
      for (int stage = first_stage; stage < 2; ++stage) {
        parallel_for(step_threads_, directions * parts_, [&](int64_t task, int) {
          const int64_t width = kernels_->gemm->f32.nr;
          const Range panels = split(panels_, parts_, task % parts_);
          const Range cols = {panels.begin * width, std::min(channels, panels.end * width)};
          advance({task / parts_, {0, batch}, cols}, step, stage, all, weights, bias);
        });
      }
    }
  }

  // A GRU's step has a stage 0 for its reset gate. Stage 1 does the rest.
  void advance(const Part& part, int64_t step, int stage, const Matrices& all,
               const Matrices& weights, const Matrices& bias) const {
    const int64_t d = part.direction, rows = part.samples.size();
    const Range cols = part.cols;
    const Matrices before = all.from(step * batch + part.samples.begin);
    const Matrices h = before.field(hidden), now = before.from(batch);
    // Every other step begins with the weights that the last one left in the cache.
    const auto add = [&](Range which, const Matrices& a) {
      multiply(*kernels_, 1, {{d, d + 1}, which, rows, cols, state_inputs, true, {}, step % 2 == 1},
               a, weights, now);
    };
    if (cell == ps_gru_linear_before_reset) {
      add({0, 2}, h);
      const Matrices fourth = bias.from(0, bias.gate);
      multiply(*kernels_, 1, {{d, d + 1}, {2, 3}, rows, cols, state_inputs, false, fourth}, h,
               weights, now.field(kept));
    } else if (cell == ps_vanilla_gru) {
      stage == 0 ? add({0, 2}, h) : add({2, 3}, now.field(kept));
    } else {
      add({0, gates}, h);
    }
    kernels_->rnn->cells_forward(cells(rows, cols.size(), stage == 0), now.at(d) + cols.begin);
  }

  bool is_training_;
  int64_t records_, panels_;
  int step_threads_;
  int64_t parts_;         // of each direction's channels
  int64_t sample_parts_;  // of each direction's samples, or 0 if the channels are shared out
};

}  // namespace

Runner plan_rnn(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_rnn_desc_t>();
  if (!RnnWeights::resolve_layout(kernels, op, op.weights_layer_desc) ||
      !RnnWeights::resolve_layout(kernels, op, op.weights_iter_desc))
    return {};
  for (const Desc* desc : {&op.src_layer_desc, &op.src_iter_desc, &op.dst_layer_desc,
                           &op.dst_iter_desc, &op.diff_src_layer_desc, &op.diff_src_iter_desc,
                           &op.diff_dst_layer_desc, &op.diff_dst_iter_desc}) {
    if (!is_plain(*desc)) return {};
  }
  for (const Desc* desc : {&op.bias_desc, &op.diff_bias_desc, &op.diff_weights_layer_desc,
                           &op.diff_weights_iter_desc}) {
    if (present(*desc) && !is_contiguous(*desc, desc->ndims - 1)) return {};
  }
  if (op.prop_kind == ps_backward) return plan_rnn_backward(request, kernels);
  return Forward(request, kernels);
}

}  // namespace primserve
