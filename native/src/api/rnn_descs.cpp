// Descriptors of recurrent cells and layers.
#include "primitives/rnn/rnn.h"

using namespace primserve;

ps_status_t ps_rnn_cell_desc_init(ps_rnn_cell_desc_t* rnn_cell_desc, ps_alg_kind_t kind,
                                  ps_alg_kind_t f, unsigned int flags, float alpha,
                                  float clipping) {
  return guard([&] {
    const ps_rnn_cell_desc_t cell = {kind, f, flags, flags & ps_rnn_cell_with_relu ? alpha : 0,
                                     flags & ps_rnn_cell_with_clipping ? clipping : 0};
    check_cell(cell);
    deref(rnn_cell_desc) = cell;
  });
}

int ps_rnn_cell_get_gates_count(const ps_rnn_cell_desc_t* rnn_cell_desc) {
  switch (rnn_cell_desc ? rnn_cell_desc->cell_kind : ps_alg_kind_undef) {
    case ps_vanilla_rnn: return 1;
    case ps_vanilla_lstm: return 4;
    case ps_vanilla_gru:
    case ps_gru_linear_before_reset: return 3;
    default: return 0;
  }
}

int ps_rnn_cell_get_states_count(const ps_rnn_cell_desc_t* rnn_cell_desc) {
  const int gates = ps_rnn_cell_get_gates_count(rnn_cell_desc);
  return gates == 4 ? 2 : gates != 0;
}

ps_status_t ps_rnn_forward_desc_init(ps_rnn_desc_t* rnn_desc, ps_prop_kind_t prop_kind,
                                     const ps_rnn_cell_desc_t* rnn_cell_desc,
                                     ps_rnn_direction_t direction, const Desc* src_layer_desc,
                                     const Desc* src_iter_desc, const Desc* weights_layer_desc,
                                     const Desc* weights_iter_desc, const Desc* bias_desc,
                                     const Desc* dst_layer_desc, const Desc* dst_iter_desc) {
  return guard([&] {
    check_forward(prop_kind);
    init_op(rnn_desc, {ps_rnn,
                       prop_kind,
                       deref(rnn_cell_desc),
                       direction,
                       optional(src_layer_desc),
                       optional(src_iter_desc),
                       optional(weights_layer_desc),
                       optional(weights_iter_desc),
                       optional(bias_desc),
                       optional(dst_layer_desc),
                       optional(dst_iter_desc),
                       {},
                       {},
                       {},
                       {},
                       {},
                       {},
                       {}});
  });
}

ps_status_t ps_rnn_backward_desc_init(
    ps_rnn_desc_t* rnn_desc, ps_prop_kind_t prop_kind, const ps_rnn_cell_desc_t* rnn_cell_desc,
    ps_rnn_direction_t direction, const Desc* src_layer_desc, const Desc* src_iter_desc,
    const Desc* weights_layer_desc, const Desc* weights_iter_desc, const Desc* bias_desc,
    const Desc* dst_layer_desc, const Desc* dst_iter_desc, const Desc* diff_src_layer_desc,
    const Desc* diff_src_iter_desc, const Desc* diff_weights_layer_desc,
    const Desc* diff_weights_iter_desc, const Desc* diff_bias_desc, const Desc* diff_dst_layer_desc,
    const Desc* diff_dst_iter_desc) {
  return guard([&] {
    require(prop_kind == ps_backward, "expected propagation kind backward, got ",
            ps_prop_kind2str(prop_kind));
    init_op(rnn_desc, {ps_rnn, prop_kind, deref(rnn_cell_desc), direction, optional(src_layer_desc),
                       optional(src_iter_desc), optional(weights_layer_desc),
                       optional(weights_iter_desc), optional(bias_desc), optional(dst_layer_desc),
                       optional(dst_iter_desc), optional(diff_src_layer_desc),
                       optional(diff_src_iter_desc), optional(diff_weights_layer_desc),
                       optional(diff_weights_iter_desc), optional(diff_bias_desc),
                       optional(diff_dst_layer_desc), optional(diff_dst_iter_desc)});
  });
}
