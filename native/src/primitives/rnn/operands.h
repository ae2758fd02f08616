// The tensors of a recurrent layer as matrices, and GEMMs of them.
#pragma once

#include "primitives/rnn/rnn.h"
#include "tensor/copy.h"

namespace primserve {

// A matrix for each direction and gate.
struct Matrices {
  int64_t offset(int64_t d, int64_t g) const { return d * direction + g * gate; }
  float* at(int64_t d, int64_t r = 0) const { return data + d * direction + r * row; }
  Matrices from(int64_t r, int64_t col = 0) const { return {at(0, r) + col, row, direction, gate}; }
  // One field of the same records, for every gate.
  Matrices field(int64_t col) const { return {data + col, row, direction, 0}; }

  float* data;
  int64_t row, direction, gate;
};

// One layer of a tensor whose first axes are layers and directions.
Matrices layer_of(const Desc& desc, float* data, int64_t layer, int row_axis, int gate_axis);

// The part of out = a * b + (out, a bias, or nothing) to compute.
struct GateGemms {
  Range directions, gates;
  int64_t rows;
  Range cols;  // begins at a whole panel
  int64_t k;
  bool accumulates = false;
  Matrices bias = {};
  bool last_gate_first = false;
};

void multiply(const Kernels& kernels, int threads, const GateGemms& part, const Matrices& a,
              const Matrices& panels, const Matrices& out);

// Weights [L, D, I, G, O] in f32 panels: along O to go forward, and along I to go back.
class RnnWeights {
 public:
  // Gives that layout to a descriptor of format `any`. Returns whether the weights can be read.
  static bool resolve_layout(const Kernels& kernels, const ps_rnn_desc_t& op, Desc& desc);

  RnnWeights(Request& request, const Kernels& kernels, int role, const Desc& desc);

  // Must come before `layer`, in each run.
  void prepare(const Args& args, int threads) const;
  Matrices layer(const Args& args, int64_t index) const;

 private:
  int role_;
  Desc packed_;
  std::optional<Copy> copy_;
  std::vector<float> factors_;  // of s8 weights, for each gate and padded channel
  int64_t scratch_ = 0;
};

// A tensor of f32 or u8 data with any strides, as rows of real values along its last axis.
class RnnData {
 public:
  RnnData(const Args& args, int role, const Desc& desc, const Codes& codes)
      : desc_(desc), data_(args.get<void>(role)), codes_(codes) {}

  explicit operator bool() const { return present(desc_); }
  void read(const Index& first, float* values, int64_t count) const;
  void write(const Index& first, const float* values, int64_t count) const;

 private:
  const Desc& desc_;
  void* data_;
  Codes codes_;
};

}  // namespace primserve
