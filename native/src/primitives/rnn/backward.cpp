// Gradients go back through time in records that lie like those of the workspace.
#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/rnn.h"
#include "kernels/transpose.h"
#include "primitives/rnn/pass.h"

namespace primserve {
namespace {

class Backward : RnnPass {
 public:
  Backward(Request& request, const Kernels& kernels)
      : RnnPass(request, kernels),
        sums_(gates + (cell == ps_gru_linear_before_reset)),
        panels_(ceil_div(channels, kernels.gemm->f32.nr)),
        gradients_(request.reserve_scratch(layer_floats_)),
        transposed_(request.reserve_scratch(std::max(inputs, state_inputs) * padded(kChunkRows))),
        packed_(request.reserve_scratch(sums_ * panels_ * kernels.gemm->f32.nr * kChunkRows)) {}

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
        for_each_state(
            layer, d, [&](const Index& at, float* state) { first.write(at, state, state_inputs); });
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
  // Weight gradients sum this many rows at a time, so that a row tile and a panel stay in L1.
  static constexpr int64_t kChunkRows = 256;

  void read_state_gradients(const Args& args, int64_t layer, const Matrices& d) const {
    for_each_state(layer, d,
                   [&](const Index&, float* state) { std::fill_n(state, state_width, 0.f); });
    const RnnData last = data(args, PS_ARG_DIFF_DST_ITER, op_.diff_dst_iter_desc);
    for_each_state(layer, d.from(rows_), [&](const Index& at, float* state) {
      if (at[2] == 1) {
        last ? last.read(at, state, channels) : void(std::fill_n(state, channels, 0.f));
      } else if (last) {
        // h's gradient is added to the one from the layer above. The gates are free to hold it
        // meanwhile.
        last.read(at, state - hidden, channels);
        kernels_->elementwise->binary(ps_binary_add, {state, true}, {state - hidden, true}, state,
                                      channels);
      }
    });
  }

  void step_back(const Matrices& now, const Matrices& before, const Matrices& weights) const {
    const Matrices d = before.from(batch);
    const auto run_cells = [&](bool reset_only) {
      parallel_ranges(threads_, directions * batch, record, [&](Range part, int) {
        for (int64_t i = part.begin; i < part.end; ++i) {
          kernels_->rnn->cells_backward(cells(1, channels, reset_only),
                                        now.at(i / batch, i % batch), d.at(i / batch, i % batch));
        }
      });
    };
    const auto pass_back = [&](int64_t g, const Matrices& a, const Matrices& out,
                               bool accumulates) {
      multiply(*kernels_, threads_,
               {{0, directions}, {g, g + 1}, batch, {0, state_inputs}, channels, accumulates}, a,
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
    const int64_t width = kernels_->gemm->f32.nr;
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
    const Matrices transposed = {args.scratch(transposed_), padded(kChunkRows), 0, 0};
    for (int64_t d = 0; d < directions; ++d) {
      for (int64_t top = 0; top < rows_; top += kChunkRows) {
        const int64_t rows = std::min(kChunkRows, rows_ - top);
        const Matrices panels = {args.scratch(packed_), 0, 0,
                                 panels_ * kernels_->gemm->f32.nr * rows};
        pack(gradients.at(d, batch + top), rows, panels.data, bias.at(d), bias.gate);
        const auto add = [&](Range which, const Matrices& a, int64_t count, const Matrices& b,
                             const Matrices& out) {
          kernels_->copy->transpose(a.at(d, top), a.row, transposed.data, transposed.row, rows,
                                    count);
          multiply(*kernels_, threads_, {{d, d + 1}, which, count, {0, channels}, rows, true},
                   transposed, b, out);
        };
        const Matrices h = all.field(hidden);
        add({0, gates}, x, inputs, panels, w);
        add({0, gates == 3 ? 2 : gates}, h, state_inputs, panels, u);
        if (cell == ps_vanilla_gru)
          add({2, 3}, all.from(batch).field(kept), state_inputs, panels, u);
        if (sums_ > gates) add({2, 3}, h, state_inputs, panels.from(0, panels.gate), u);
      }
    }
  }

  int64_t sums_;  // the gates, and a linear part that is kept: what has a bias
  int64_t panels_, gradients_, transposed_, packed_;
};

}  // namespace

Runner plan_rnn_backward(Request& request, const Kernels& kernels) {
  return Backward(request, kernels);
}

}  // namespace primserve
