// LSTM inference from zero states, with as many input channels as hidden ones.
#include <cmath>

#include "worker.h"

Case prepare(std::istream& words) {
  int batch, hidden, steps, layers, directions;
  words >> batch >> hidden >> steps >> layers >> directions;
  const auto x = any({steps, batch, hidden}), y = any({steps, batch, directions * hidden});
  const auto w = any({layers, directions, hidden, 4, hidden});
  const auto bias = any({layers, directions, 4, hidden});
  // The usual size of weights.
  const float scale = 1 / std::sqrt(float(hidden));
#ifdef ONEDNN
  const auto direction = directions == 1 ? dnnl::rnn_direction::unidirectional_left2right
                                         : dnnl::rnn_direction::bidirectional_concat;
  const dnnl::lstm_forward::primitive_desc pd(engine, dnnl::prop_kind::forward_inference, direction,
                                              x, {}, {}, w, w, bias, y, {}, {});
  return primitive_case(
      pd, {DNNL_ARG_SRC_LAYER, DNNL_ARG_WEIGHTS_LAYER, DNNL_ARG_WEIGHTS_ITER, DNNL_ARG_BIAS},
      DNNL_ARG_DST_LAYER, scale);
#else
  const auto direction = directions == 1 ? ps_unidirectional_left2right : ps_bidirectional_concat;
  ps_rnn_cell_desc_t cell;
  ps_rnn_desc_t op;
  ok(ps_rnn_cell_desc_init(&cell, ps_vanilla_lstm, ps_alg_kind_undef, 0, 0, 0));
  ok(ps_rnn_forward_desc_init(&op, ps_forward_inference, &cell, direction, &x, nullptr, &w, &w,
                              &bias, &y, nullptr));
  return primitive_case(&op,
                        {PS_ARG_SRC_LAYER, PS_ARG_WEIGHTS_LAYER, PS_ARG_WEIGHTS_ITER, PS_ARG_BIAS},
                        PS_ARG_DST_LAYER, scale);
#endif
}
