// What the layers share whose src and dst have one descriptor, `data`, and whose gradients of
// those have another, `diff`. Going forward, `diff` is absent.
#pragma once

#include "primitives/reference.h"

namespace primserve {

inline bool goes_backward(ps_prop_kind_t prop_kind) {
  return prop_kind == ps_backward || prop_kind == ps_backward_data;
}

inline void check_backward(ps_prop_kind_t prop_kind) {
  require(goes_backward(prop_kind), "expected backward or backward_data, got ",
          ps_prop_kind2str(prop_kind));
}

inline void check_layer(ps_prop_kind_t prop_kind, const Desc& data, const Desc& diff) {
  check(data, "the data");
  if (!goes_backward(prop_kind)) {
    check_forward(prop_kind);
    return require(!present(diff), "a forward pass has no gradient");
  }
  check(diff, "the gradient");
  require(shape(diff) == shape(data), "the gradient ", diff, " does not suit the data ", data);
}

// `saved` is the role of the forward tensor that a backward pass reads.
inline std::vector<Argument> layer_arguments(const Desc& data, const Desc& diff,
                                             int saved = PS_ARG_SRC) {
  if (!present(diff)) return {{PS_ARG_SRC, data}, {PS_ARG_DST, data, true}};
  return {{saved, data}, {PS_ARG_DIFF_DST, diff}, {PS_ARG_DIFF_SRC, diff, true}};
}

// Data of format `any` gets `order`, and a gradient that of the data. Returns whether both are
// now dense f32, and lie alike.
inline bool resolve_layer(Desc& data, Desc& diff, const Order& order) {
  resolve_layout(data, order);
  return resolve_layout(diff, order_of(data)) && is_dense(data) && all_f32({&data, &diff});
}

inline bool resolve_layer(Desc& data, Desc& diff) {
  return resolve_layer(data, diff, row_major(data.ndims));
}

}  // namespace primserve
