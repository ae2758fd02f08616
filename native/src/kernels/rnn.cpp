// What a recurrent cell does between its GEMMs.
#include "kernels/rnn.h"

#include "kernels/entries.h"
#include "kernels/math.h"

namespace primserve::PS_ISA {
namespace {

// One vector of channels, in each field of a record.
template <class T>
struct Fields {
  PS_INLINE Vec operator[](int64_t field) const { return load(data + field, lanes); }
  PS_INLINE Vec set(int64_t field, Vec value) const {
    return store(data + field, value, lanes), value;
  }
  PS_INLINE void add(int64_t field, Vec value) const { set(field, (*this)[field] + value); }

  T* data;
  int lanes;
};

// Calls body(offset, lanes) for each vector of the block.
template <class Body>
PS_INLINE void for_each_cell(const Cells& cells, Body body) {
  const int64_t rows = cells.rows, cols = cells.cols, stride = cells.stride;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; col += kLanes) {
      body(row * stride + col, int(cols - col < kLanes ? cols - col : kLanes));
    }
  }
}

// The logistic function's, from its result.
PS_INLINE Vec slope(Vec y) { return y * (1.f - y); }

}  // namespace

void cells_forward(const Cells& cells, float* records) {
  const int64_t one = cells.channels, kept = cells.kept, hidden = cells.hidden, step = cells.step;
  const auto map = [&](auto body) {
    for_each_cell(cells, [=](int64_t at, int lanes) { body(Fields<float>{records + at, lanes}); });
  };
  // Each loop has few functions that wait for each other, so that its turns can overlap.
  const auto activate = [&](int gate, auto function) {
    map([=](auto x) { x.set(gate * one, function(x[gate * one])); });
  };
  const auto by_logistic = [](Vec a) { return logistic(a); };
  switch (cells.kind) {
    case ps_vanilla_rnn:
      return map([=, f = cells.activation](auto x) {
        const Vec a = x[0];
        x.set(hidden, f == ps_eltwise_relu   ? max(Vec{}, a)
                      : f == ps_eltwise_tanh ? tanh(a)
                                             : logistic(a));
      });
    case ps_vanilla_lstm:
      activate(0, by_logistic);
      activate(1, by_logistic);
      activate(2, [](Vec a) { return tanh(a); });
      activate(3, by_logistic);
      map([=](auto x) {
        const Vec c = x.set(kept, fma(x[one], x[kept - step], x[0] * x[2 * one]));
        x.set(hidden, x[3 * one] * tanh(c));
      });
      if (cells.scale == 0) return;
      return map([=, scale = cells.scale, shift = cells.shift](auto x) {
        x.set(hidden, (clamp(round(x[hidden] * scale + shift), 0, 255) - shift) / scale);
      });
    default:
      if (cells.kind == ps_gru_linear_before_reset) {
        map([=](auto x) { x.add(2 * one, x.set(one, logistic(x[one])) * x[kept]); });
      } else if (cells.reset_only) {
        return map([=](auto x) { x.set(kept, x.set(one, logistic(x[one])) * x[hidden - step]); });
      }
      activate(0, by_logistic);
      return map([=](auto x) {
        const Vec u = x[0], n = x.set(2 * one, tanh(x[2 * one]));
        x.set(hidden, fma(u, x[hidden - step], (1.f - u) * n));
      });
  }
}

void cells_backward(const Cells& cells, const float* records, float* gradients) {
  const int64_t one = cells.channels, kept = cells.kept, hidden = cells.hidden, step = cells.step;
  const auto map = [&](auto body) {
    for_each_cell(cells, [=](int64_t at, int lanes) {
      body(Fields<const float>{records + at, lanes}, Fields<float>{gradients + at, lanes});
    });
  };
  switch (cells.kind) {
    case ps_vanilla_rnn:
      return map([=, f = cells.activation](auto x, auto d) {
        const Vec h = x[hidden];
        d.set(0, d[hidden] * (f == ps_eltwise_relu   ? (h > 0.f ? splat(1) : Vec{})
                              : f == ps_eltwise_tanh ? 1.f - h * h
                                                     : slope(h)));
      });
    case ps_vanilla_lstm:
      return map([=](auto x, auto d) {
        const Vec i = x[0], f = x[one], g = x[2 * one], o = x[3 * one], t = tanh(x[kept]);
        const Vec dh = d[hidden], dc = d[kept] + dh * o * (1.f - t * t);
        d.set(0, dc * g * slope(i));
        d.set(one, dc * x[kept - step] * slope(f));
        d.set(2 * one, dc * i * (1.f - g * g));
        d.set(3 * one, dh * t * slope(o));
        d.set(kept - step, dc * f);
      });
    default:
      if (cells.reset_only) {
        return map([=](auto x, auto d) {
          d.set(one, d[kept] * x[hidden - step] * slope(x[one]));
          d.add(hidden - step, d[kept] * x[one]);
        });
      }
      return map([=, is_linear = cells.kind == ps_gru_linear_before_reset](auto x, auto d) {
        const Vec u = x[0], n = x[2 * one], dh = d[hidden];
        const Vec dn = d.set(2 * one, dh * (1.f - u) * (1.f - n * n));
        d.set(0, dh * (x[hidden - step] - n) * slope(u));
        d.add(hidden - step, dh * u);
        if (!is_linear) return;
        d.set(one, dn * x[kept] * slope(x[one]));
        d.set(kept, dn * x[one]);
      });
  }
}

constexpr RnnKernels rnn_kernels = {
    .cells_forward = cells_forward,
    .cells_backward = cells_backward,
};

}  // namespace primserve::PS_ISA
