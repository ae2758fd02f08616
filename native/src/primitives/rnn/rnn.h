// Recurrent layers on the GEMM driver.
#pragma once

#include "primitives/selection.h"

namespace primserve {

// The sizes of an operation, and the layout of its workspace.
//
// The workspace has a record for each layer, direction, step and sample, after a first one that
// holds the incoming states. In a record the gates come first. Then comes what the cell keeps: an
// LSTM's c, a GRU's r * h, or, with the linear part before the reset, that part. Then comes h.
struct RnnShape {
  explicit RnnShape(const ps_rnn_desc_t& op)
      : cell(op.cell_desc.cell_kind),
        direction(op.direction),
        layers(op.weights_layer_desc.dims[0]),
        directions(direction == ps_bidirectional_concat || direction == ps_bidirectional_sum ? 2
                                                                                             : 1),
        steps(op.src_layer_desc.dims[0]),
        batch(op.src_layer_desc.dims[1]),
        gates(ps_rnn_cell_get_gates_count(&op.cell_desc)),
        states(ps_rnn_cell_get_states_count(&op.cell_desc)),
        inputs(op.weights_layer_desc.dims[2]),
        state_inputs(op.weights_iter_desc.dims[2]),
        channels(op.weights_layer_desc.dims[4]),
        state_width(std::max(state_inputs, channels)),
        kept(gates * channels),
        hidden(kept + (cell == ps_vanilla_rnn ? 0 : state_width)),
        record(padded(hidden + state_width)) {}

  // An odd number of cache lines, so that the rows of a tile do not compete for one cache set.
  static int64_t padded(int64_t floats) { return round_up(floats, 16) | 16; }

  Desc workspace() const { return row_major_desc({layers, directions, steps + 1, batch, record}); }
  // Where a state lies in a record.
  int64_t field(int64_t state) const { return state == 0 ? hidden : kept; }
  // The time of a direction's step; and the step at a time, since the map is its own inverse.
  int64_t time(int64_t d, int64_t step) const {
    return d == 1 || direction == ps_unidirectional_right2left ? steps - 1 - step : step;
  }
  // Where a direction's channels begin in dst_layer.
  int64_t first_channel(int64_t d) const {
    return direction == ps_bidirectional_concat ? d * channels : 0;
  }

  ps_alg_kind_t cell;
  ps_rnn_direction_t direction;
  int64_t layers, directions, steps, batch, gates, states;
  int64_t inputs, state_inputs, channels;  // of src_layer, of src_iter, and of the new states
  int64_t state_width;  // states are cut or filled with zeros where the last two differ
  int64_t kept, hidden, record;
};

inline bool is_int8(const ps_rnn_desc_t& op) { return op.weights_layer_desc.data_type == ps_s8; }

// The map between real values and the u8 data of an int8 operation.
struct Codes {
  explicit Codes(const Attributes& attr) : scale(attr.rnn_data_scale), shift(attr.rnn_data_shift) {}
  uint8_t code(float value) const { return convert<uint8_t>(value * scale + shift); }
  float value(float code) const { return (code - shift) / scale; }

  float scale, shift;
};

// Weights in other layouts than the tile reads are copied to the scratchpad on each run.
Runner plan_rnn(Request& request, const Kernels& kernels);

void check_cell(const ps_rnn_cell_desc_t& cell);

// The request's layouts must be resolved.
Runner rnn_reference(Request& request);

}  // namespace primserve
