#include "drivers/rnn.h"

#include "core/threads.h"
#include "drivers/epilogue.h"
#include "drivers/rnn_operands.h"

namespace primserve {
namespace {

using Op = ps_rnn_desc_t;

// Multiply-adds that take as long as moving one element, for deciding on threads.
constexpr int64_t kProductsPerElement = 8;

// What both passes share. Inside, every matrix has its rows in the order of its direction's steps.
class Pass : protected RnnShape {
 protected:
  Pass(Request& request, const Kernels& kernels)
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
          kernels_->binary(ps_binary_add, {row(0) + left, true}, {row(1) + left, true}, sum, size);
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

class Forward : Pass {
 public:
  Forward(Request& request, const Kernels& kernels)
      : Pass(request, kernels),
        is_training_(op_.prop_kind == ps_forward_training),
        records_(request.reserve_scratch(is_training_ ? 0 : layer_floats_)),
        panels_(ceil_div(channels, kernels.tile_cols)),
        // Reading a weight costs about as much as using it for one more sample.
        step_threads_(
            threads_for(threads_, directions * gates * channels * carried / kProductsPerElement *
                                      std::min<int64_t>(batch + 1, kMaxThreads))),
        parts_(std::min<int64_t>(panels_, ceil_div(step_threads_, directions))) {}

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
  void read_states(const Args& args, int64_t layer, const Matrices& to) const {
    const RnnData first = data(args, PS_ARG_SRC_ITER, op_.src_iter_desc);
    for_each_state(layer, to, [&](const Index& at, float* state) {
      std::fill_n(state, state_width, 0.f);
      if (first) first.read(at, state, carried);
      if (!is_int8(op_) || at[2] != 0) return;
      for (int64_t i = 0; i < carried; ++i) state[i] = codes_.value(codes_.code(state[i]));
    });
  }

  // A task takes some channels through all their gates, so that a step needs one meeting.
  void recur(const Matrices& all, const Matrices& weights, const Matrices& bias) const {
    for (int64_t step = 0; step < steps; ++step) {
      const Matrices h = all.from(step * batch).field(hidden), now = all.from((step + 1) * batch);
      for (int stage = cell != ps_vanilla_gru; stage < 2; ++stage) {
        parallel_for(step_threads_, directions * parts_, [&](int64_t task, int) {
          const int64_t d = task / parts_, width = kernels_->tile_cols;
          const Range part = split(panels_, parts_, task % parts_);
          const Range cols = {part.begin * width, std::min(channels, part.end * width)};
          // Every other step begins with the weights that the last one left in the cache.
          const auto add = [&](Range which, const Matrices& a) {
            multiply(*kernels_, 1,
                     {{d, d + 1}, which, batch, cols, carried, true, {}, step % 2 == 1}, a, weights,
                     now);
          };
          if (cell == ps_gru_linear_before_reset) {
            add({0, 2}, h);
            const Matrices fourth = bias.data ? bias.from(0, bias.gate) : bias;
            multiply(*kernels_, 1, {{d, d + 1}, {2, 3}, batch, cols, carried, false, fourth}, h,
                     weights, now.field(kept));
          } else if (cell == ps_vanilla_gru) {
            stage == 0 ? add({0, 2}, h) : add({2, 3}, now.field(kept));
          } else {
            add({0, gates}, h);
          }
          kernels_->cells_forward(cells(batch, cols.size(), stage == 0), now.at(d) + cols.begin);
        });
      }
    }
  }

  bool is_training_;
  int64_t records_, panels_;
  int step_threads_;
  int64_t parts_;
};

class Backward : Pass {
 public:
  Backward(Request& request, const Kernels& kernels)
      : Pass(request, kernels),
        sums_(gates + (cell == ps_gru_linear_before_reset)),
        panels_(ceil_div(channels, kernels.tile_cols)),
        gradients_(request.reserve_scratch(layer_floats_)),
        turned_(request.reserve_scratch(std::max(inputs, carried) * padded(kChunkRows))),
        packed_(request.reserve_scratch(sums_ * panels_ * kernels.tile_cols * kChunkRows)) {}

  void operator()(const Args& args) const {
    if (batch == 0) return;
    const Matrices x = begin(args), d = records(args.scratch(gradients_));
    if (steps) {
      read_layer(data(args, PS_ARG_DIFF_DST_LAYER, op_.diff_dst_layer_desc), channels,
                 first_channel(1), outputs(d));
    }
    for (int64_t layer = layers - 1; layer >= 0; --layer) {
      const Matrices all = records(args.get(PS_ARG_WORKSPACE) + layer * layer_floats_);
      read_state_gradients(args, layer, d);
      for (int64_t step = steps - 1; step >= 0; --step) {
        step_back(all.from((step + 1) * batch), d.from(step * batch),
                  state_weights_.layer(args, layer));
      }
      if (const RnnData first = data(args, PS_ARG_DIFF_SRC_ITER, op_.diff_src_iter_desc)) {
        for_each_state(layer, d,
                       [&](const Index& at, float* state) { first.write(at, state, carried); });
      }
      if (steps == 0) continue;
      add_weight_gradients(args, layer, layer ? outputs(records(all.data - layer_floats_)) : x, all,
                           d);
      // The input's gradient takes the input's place.
      for (int64_t g = 0; g < gates; ++g) {
        multiply(*kernels_, threads_,
                 {{0, directions}, {g, g + 1}, rows_, {0, inputs}, channels, g > 0}, d.from(batch),
                 input_weights_.layer(args, layer), layer ? outputs(d) : x);
      }
    }
    write_layer(data(args, PS_ARG_DIFF_SRC_LAYER, op_.diff_src_layer_desc), inputs, 0, x);
  }

 private:
  // Weight gradients sum this many rows at a time, so that a strip and a panel stay in L1.
  static constexpr int64_t kChunkRows = 256;

  void read_state_gradients(const Args& args, int64_t layer, const Matrices& d) const {
    for_each_state(layer, d,
                   [&](const Index&, float* state) { std::fill_n(state, state_width, 0.f); });
    const RnnData last = data(args, PS_ARG_DIFF_DST_ITER, op_.diff_dst_iter_desc);
    for_each_state(layer, d.from(rows_), [&](const Index& at, float* state) {
      if (at[2] == 1) {
        last ? last.read(at, state, channels) : void(std::fill_n(state, channels, 0.f));
      } else if (last) {
        // That of h joins the one from above. The gates have room for it meanwhile.
        last.read(at, state - hidden, channels);
        kernels_->binary(ps_binary_add, {state, true}, {state - hidden, true}, state, channels);
      }
    });
  }

  void step_back(const Matrices& now, const Matrices& before, const Matrices& weights) const {
    const Matrices d = before.from(batch);
    const auto run_cells = [&](bool reset_only) {
      parallel_ranges(threads_, directions * batch, record, [&](Range part, int) {
        for (int64_t i = part.begin; i < part.end; ++i) {
          kernels_->cells_backward(cells(1, channels, reset_only), now.at(i / batch, i % batch),
                                   d.at(i / batch, i % batch));
        }
      });
    };
    const auto pass_back = [&](int64_t g, const Matrices& a, const Matrices& out,
                               bool accumulates) {
      multiply(*kernels_, threads_,
               {{0, directions}, {g, g + 1}, batch, {0, carried}, channels, accumulates}, a,
               weights, out);
    };
    run_cells(false);
    for (int64_t g = gates - 1; g >= 0; --g) {
      if (g == 2 && cell == ps_vanilla_gru) {
        pass_back(g, d, d.field(kept), false);
        run_cells(true);
      } else {
        pass_back(g, g == 2 && sums_ > gates ? d.field(kept) : d, before.field(hidden), true);
      }
    }
  }

  // Packs the gradients of the sums in some rows, and adds them to those of the bias.
  void pack(const float* from, int64_t rows, float* panels, float* bias,
            int64_t bias_stride) const {
    const int64_t width = kernels_->tile_cols;
    parallel_ranges(threads_, sums_ * panels_, rows * width, [&](Range part, int) {
      for (int64_t i = part.begin; i < part.end; ++i) {
        const int64_t g = i / panels_;
        const Range cols = piece(channels, width, i % panels_);
        for (int64_t row = 0; row < rows; ++row) {
          const float* values = from + row * record + g * channels + cols.begin;
          float* packed = panels + (i * rows + row) * width;
          std::fill(std::copy_n(values, cols.size(), packed), packed + width, 0.f);
          for (int64_t c = 0; bias && c < cols.size(); ++c)
            bias[g * bias_stride + cols.begin + c] += values[c];
        }
      }
    });
  }

  void add_weight_gradients(const Args& args, int64_t layer, const Matrices& x, const Matrices& all,
                            const Matrices& gradients) const {
    const auto target = [&](int role, const Desc& desc) {
      return layer_of(desc, args.get(role), layer, 2, desc.ndims - 2);
    };
    const Matrices w = target(PS_ARG_DIFF_WEIGHTS_LAYER, op_.diff_weights_layer_desc);
    const Matrices u = target(PS_ARG_DIFF_WEIGHTS_ITER, op_.diff_weights_iter_desc);
    const Matrices bias = target(PS_ARG_DIFF_BIAS, op_.diff_bias_desc);
    const Matrices turned = {args.scratch(turned_), padded(kChunkRows), 0, 0};
    for (int64_t d = 0; d < directions; ++d) {
      for (int64_t top = 0; top < rows_; top += kChunkRows) {
        const int64_t rows = std::min(kChunkRows, rows_ - top);
        const Matrices panels = {args.scratch(packed_), 0, 0, panels_ * kernels_->tile_cols * rows};
        pack(gradients.at(d, batch + top), rows, panels.data, bias.at(d), bias.gate);
        const auto add = [&](Range which, const Matrices& a, int64_t count, const Matrices& b,
                             const Matrices& out) {
          kernels_->transpose(a.at(d, top), a.row, turned.data, turned.row, rows, count);
          multiply(*kernels_, threads_, {{d, d + 1}, which, count, {0, channels}, rows, true},
                   turned, b, out);
        };
        const Matrices h = all.field(hidden);
        add({0, gates}, x, inputs, panels, w);
        add({0, gates == 3 ? 2 : gates}, h, carried, panels, u);
        if (cell == ps_vanilla_gru) add({2, 3}, all.from(batch).field(kept), carried, panels, u);
        if (sums_ > gates) add({2, 3}, h, carried, panels.from(0, panels.gate), u);
      }
    }
  }

  int64_t sums_;  // the gates, and a linear part that is kept: what has a bias
  int64_t panels_, gradients_, turned_, packed_;
};

}  // namespace

Runner plan_rnn(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  if (!RnnWeights::settle(kernels, op, op.weights_layer_desc) ||
      !RnnWeights::settle(kernels, op, op.weights_iter_desc))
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
  if (op.prop_kind == ps_backward) return Backward(request, kernels);
  return Forward(request, kernels);
}

}  // namespace primserve
