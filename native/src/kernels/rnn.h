// The cells of recurrent layers.
#pragma once

#include "kernels/kernels.h"

namespace primserve {

// One step of a recurrent layer, for a block of samples and channels. Each sample has a record:
// its gates, `channels` apart, then what the cell keeps at `kept`, then its output at `hidden`.
// A record of gradients has the same layout.
struct Cells {
  ps_alg_kind_t kind;
  ps_alg_kind_t activation;
  bool reset_only;  // a GRU's reset gate is computed first, since a GEMM needs it
  int64_t rows;
  int64_t cols;
  int64_t stride;  // from one sample's record to the next one's
  int64_t step;    // from a sample's previous record to this one
  int64_t channels;
  int64_t kept;
  int64_t hidden;
  float scale;  // unless 0, outputs are rounded to values that a u8 with these parameters can hold
  float shift;
};

struct RnnKernels {
  // Turns the sums in the gates into their activations, and makes the new states.
  void (*cells_forward)(const Cells& cells, float* records);
  // Turns the new states' gradients into those of the sums, and of the old states.
  void (*cells_backward)(const Cells& cells, const float* records, float* gradients);
};

}  // namespace primserve
