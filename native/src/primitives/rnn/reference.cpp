// The plain reference of the recurrent layers.
#include "primitives/reference.h"

#include "primitives/rnn/rnn.h"

namespace primserve {
namespace {

using Op = ps_rnn_desc_t;
using Values = std::vector<double>;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// One run. Samples do not depend on each other, so it takes them through the layers one by one.
class Reference : RnnShape {
 public:
  Reference(const Op& op, const Attributes& attr, const Args& args, float* records)
      : RnnShape(op), op_(op), attr_(attr), args_(args), records_(records) {}

  void forward(int64_t n) const {
    for (int64_t d = 0; d < directions; ++d) {
      for (int64_t l = 0; l < layers; ++l) {
        for_each_state(state_width, [&](int64_t state, int64_t c) {
          const double value =
              c < state_inputs ? read(PS_ARG_SRC_ITER, op_.src_iter_desc, {l, d, state, n, c}) : 0;
          record_of(l, d, 0, n)[field(state) + c] = state == 0 ? requantised(value) : float(value);
        });
        for (int64_t step = 0; step < steps; ++step) step_forward(l, d, step, n);
        for_each_state(channels, [&](int64_t state, int64_t c) {
          write(PS_ARG_DST_ITER, op_.dst_iter_desc, {l, d, state, n, c},
                record_of(l, d, steps, n)[field(state) + c]);
        });
      }
    }
    for (int64_t t = 0; t < steps; ++t) {
      Values y(op_.dst_layer_desc.dims[2]);
      for (int64_t d = 0; d < directions; ++d) {
        const float* h = record_of(layers - 1, d, time(d, t) + 1, n) + hidden;
        for (int64_t c = 0; c < channels; ++c) y[first_channel(d) + c] += h[c];
      }
      for (int64_t c = 0; c < std::ssize(y); ++c)
        write(PS_ARG_DST_LAYER, op_.dst_layer_desc, {t, n, c}, y[c]);
    }
  }

  void backward(int64_t n) const {
    std::vector<Values> dx(steps, Values(inputs));
    for (int64_t d = 0; d < directions; ++d) {
      std::vector<Values> flow(steps, Values(channels));  // from the layer above, by step
      for (int64_t step = 0; step < steps; ++step) {
        for (int64_t c = 0; c < channels; ++c) {
          flow[step][c] = read(PS_ARG_DIFF_DST_LAYER, op_.diff_dst_layer_desc,
                               {time(d, step), n, first_channel(d) + c});
        }
      }
      for (int64_t l = layers - 1; l >= 0; --l) {
        Values later[2] = {Values(state_width), Values(state_width)};
        for_each_state(channels, [&](int64_t state, int64_t c) {
          later[state][c] = read(PS_ARG_DIFF_DST_ITER, op_.diff_dst_iter_desc, {l, d, state, n, c});
        });
        for (int64_t step = steps - 1; step >= 0; --step)
          flow[step] = step_back(l, d, step, n, flow[step], later[0], later[1]);
        for_each_state(state_inputs, [&](int64_t state, int64_t c) {
          write(PS_ARG_DIFF_SRC_ITER, op_.diff_src_iter_desc, {l, d, state, n, c}, later[state][c]);
        });
      }
      for (int64_t t = 0; t < steps; ++t) {
        for (int64_t c = 0; c < inputs; ++c) {
          write(PS_ARG_DIFF_SRC_LAYER, op_.diff_src_layer_desc, {t, n, c},
                dx[t][c] += flow[time(d, t)][c]);
        }
      }
    }
  }

 private:
  template <class Body>
  void for_each_state(int64_t count, Body body) const {
    for (int64_t i = 0; i < states * count; ++i) body(i / count, i % count);
  }

  float* record_of(int64_t l, int64_t d, int64_t slot, int64_t n) const {
    return records_ + (((l * directions + d) * (steps + 1) + slot) * batch + n) * record;
  }

  // Real values, whatever the type. An absent tensor is zeros.
  double read(int role, const Desc& desc, const Index& at) const {
    if (!present(desc)) return 0;
    const double value = Tensor(args_, role, desc).at(at);
    const std::vector<float>& scales = attr_.rnn_weights_scales;
    if (desc.data_type == ps_s8) return value / scales[(at[3] * channels + at[4]) % scales.size()];
    return desc.data_type == ps_u8 ? Codes(attr_).value(float(value)) : value;
  }

  void write(int role, const Desc& desc, const Index& at, double value) const {
    if (desc.data_type == ps_u8) value = Codes(attr_).code(float(value));
    if (present(desc)) Tensor(args_, role, desc).set(at, value);
  }

  void add(int role, const Desc& desc, const Index& at, double value) const {
    write(role, desc, at, read(role, desc, at) + value);
  }

  float requantised(double h) const {
    return is_int8(op_) ? Codes(attr_).value(Codes(attr_).code(float(h))) : float(h);
  }

  double input(int64_t l, int64_t d, int64_t step, int64_t n, int64_t c) const {
    if (l > 0) return record_of(l - 1, d, step + 1, n)[hidden + c];
    return read(PS_ARG_SRC_LAYER, op_.src_layer_desc, {time(d, step), n, c});
  }

  void step_forward(int64_t l, int64_t d, int64_t step, int64_t n) const {
    const float* before = record_of(l, d, step, n);
    float* now = record_of(l, d, step + 1, n);
    const auto bias = [&](int64_t g, int64_t o) {
      return read(PS_ARG_BIAS, op_.bias_desc, {l, d, g, o});
    };
    const auto from_input = [&](int64_t g, int64_t o) {
      double sum = bias(g, o);
      for (int64_t i = 0; i < inputs; ++i)
        sum += input(l, d, step, n, i) *
               read(PS_ARG_WEIGHTS_LAYER, op_.weights_layer_desc, {l, d, i, g, o});
      return sum;
    };
    const auto from_state = [&](int64_t g, int64_t o, const float* h) {
      double sum = 0;
      for (int64_t i = 0; i < state_inputs; ++i)
        sum += h[i] * read(PS_ARG_WEIGHTS_ITER, op_.weights_iter_desc, {l, d, i, g, o});
      return sum;
    };
    const auto sum = [&](int64_t g, int64_t o) {
      return from_input(g, o) + from_state(g, o, before + hidden);
    };
    const auto keep = [&](int64_t offset, double value) { return now[offset] = float(value); };
    for (int64_t o = 0; o < channels && gates == 3; ++o) {
      const double r = keep(channels + o, logistic(sum(1, o)));
      keep(kept + o, cell == ps_vanilla_gru ? r * before[hidden + o]
                                            : from_state(2, o, before + hidden) + bias(3, o));
    }
    for (int64_t o = 0; o < channels; ++o) {
      if (cell == ps_vanilla_rnn) {
        keep(hidden + o, eltwise_value(op_.cell_desc.activation_kind, keep(o, sum(0, o)), 0, 0));
      } else if (cell == ps_vanilla_lstm) {
        double y[4];
        for (int g = 0; g < 4; ++g)
          y[g] = keep(g * channels + o, g == 2 ? std::tanh(sum(g, o)) : logistic(sum(g, o)));
        const double c = keep(kept + o, y[1] * before[kept + o] + y[0] * y[2]);
        keep(hidden + o, requantised(y[3] * std::tanh(c)));
      } else {
        const double reset = cell == ps_vanilla_gru ? from_state(2, o, now + kept)
                                                    : now[channels + o] * now[kept + o];
        const double u = keep(o, logistic(sum(0, o)));
        keep(hidden + o, u * before[hidden + o] +
                             (1 - u) * keep(2 * channels + o, std::tanh(from_input(2, o) + reset)));
      }
    }
  }

  // Takes the gradients of h and c one step back, and returns that of the input.
  Values step_back(int64_t l, int64_t d, int64_t step, int64_t n, const Values& above, Values& dh,
                   Values& dc) const {
    const float *before = record_of(l, d, step, n), *now = record_of(l, d, step + 1, n);
    const auto slope = [](double y) { return y * (1 - y); };
    Values dx(inputs), earlier(state_width), reset(state_width);
    // The gradient of one term of a sum goes to both factors of each of its products.
    const auto to_input = [&](int64_t g, int64_t o, double delta) {
      add(PS_ARG_DIFF_BIAS, op_.diff_bias_desc, {l, d, g, o}, delta);
      for (int64_t i = 0; i < inputs; ++i) {
        dx[i] += delta * read(PS_ARG_WEIGHTS_LAYER, op_.weights_layer_desc, {l, d, i, g, o});
        add(PS_ARG_DIFF_WEIGHTS_LAYER, op_.diff_weights_layer_desc, {l, d, i, g, o},
            delta * input(l, d, step, n, i));
      }
    };
    const auto to_state = [&](int64_t g, int64_t o, double delta, const float* h,
                              Values& gradient) {
      for (int64_t i = 0; i < state_inputs; ++i) {
        gradient[i] += delta * read(PS_ARG_WEIGHTS_ITER, op_.weights_iter_desc, {l, d, i, g, o});
        add(PS_ARG_DIFF_WEIGHTS_ITER, op_.diff_weights_iter_desc, {l, d, i, g, o}, delta * h[i]);
      }
    };
    const auto to_both = [&](int64_t g, int64_t o, double delta) {
      to_input(g, o, delta);
      to_state(g, o, delta, before + hidden, earlier);
    };
    for (int64_t o = 0; o < channels; ++o) {
      const auto gate = [&](int g) -> double { return now[g * channels + o]; };
      const double dy = dh[o] + above[o], h = now[hidden + o];
      if (cell == ps_vanilla_rnn) {
        const ps_alg_kind_t f = op_.cell_desc.activation_kind;
        to_both(0, o,
                dy * (f == ps_eltwise_relu   ? h > 0
                      : f == ps_eltwise_tanh ? 1 - h * h
                                             : slope(h)));
      } else if (cell == ps_vanilla_lstm) {
        const double t = std::tanh(double(now[kept + o])), c = dc[o] + dy * gate(3) * (1 - t * t);
        to_both(0, o, c * gate(2) * slope(gate(0)));
        to_both(1, o, c * before[kept + o] * slope(gate(1)));
        to_both(2, o, c * gate(0) * (1 - gate(2) * gate(2)));
        to_both(3, o, dy * t * slope(gate(3)));
        dc[o] = c * gate(1);
      } else {
        const double dn = dy * (1 - gate(0)) * (1 - gate(2) * gate(2));
        earlier[o] += dy * gate(0);
        to_both(0, o, dy * (before[hidden + o] - gate(2)) * slope(gate(0)));
        to_input(2, o, dn);
        if (cell == ps_vanilla_gru) {
          to_state(2, o, dn, now + kept, reset);
        } else {
          to_both(1, o, dn * now[kept + o] * slope(gate(1)));
          to_state(2, o, dn * gate(1), before + hidden, earlier);
          add(PS_ARG_DIFF_BIAS, op_.diff_bias_desc, {l, d, 3, o}, dn * gate(1));
        }
      }
    }
    for (int64_t o = 0; o < channels && cell == ps_vanilla_gru; ++o) {
      earlier[o] += reset[o] * now[channels + o];
      to_both(1, o, reset[o] * before[hidden + o] * slope(now[channels + o]));
    }
    dh = earlier;
    return dx;
  }

  const Op& op_;
  const Attributes& attr_;
  const Args& args_;
  float* records_;
};

}  // namespace

Runner rnn_reference(Request& request) {
  const Op& op = request.op<Op>();
  const bool has_workspace = op.prop_kind != ps_forward_inference;
  const int64_t own =
      request.reserve_scratch(has_workspace ? 0 : element_count(RnnShape(op).workspace()));
  return [=, attr = request.attr](const Args& args) {
    const Reference run(op, attr, args,
                        has_workspace ? args.get(PS_ARG_WORKSPACE) : args.scratch(own));
    for (int64_t n = 0; n < op.src_layer_desc.dims[1]; ++n)
      op.prop_kind == ps_backward ? run.backward(n) : run.forward(n);
  };
}

}  // namespace primserve
