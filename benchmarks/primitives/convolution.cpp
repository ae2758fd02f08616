// A square convolution that keeps its size, but for the stride.
#include "worker.h"

Case prepare(std::istream& words) {
  std::string pass;
  int batch, inputs, outputs, size, kernel, stride, groups;
  words >> pass >> batch >> inputs >> outputs >> size >> kernel >> stride >> groups;
  const int pad = kernel / 2, smaller = (size - 1) / stride + 1;
  const auto x = any({batch, inputs, size, size}), y = any({batch, outputs, smaller, smaller});
  const auto w = groups == 1 ? any({outputs, inputs, kernel, kernel})
                             : any({groups, outputs / groups, inputs / groups, kernel, kernel});
#ifdef ONEDNN
  const dnnl::memory::dims strides = {stride, stride}, pads = {pad, pad};
  const auto alg = dnnl::algorithm::convolution_auto;
  const auto kind =
      pass == "forward" ? dnnl::prop_kind::forward_inference : dnnl::prop_kind::forward_training;
  const dnnl::convolution_forward::primitive_desc forward(engine, kind, alg, x, w, y, strides, pads,
                                                          pads);
  if (pass == "forward")
    return primitive_case(forward, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS}, DNNL_ARG_DST);
  if (pass == "data") {
    const dnnl::convolution_backward_data::primitive_desc pd(engine, alg, x, w, y, strides, pads,
                                                             pads, forward);
    return primitive_case(pd, {DNNL_ARG_DIFF_DST, DNNL_ARG_WEIGHTS}, DNNL_ARG_DIFF_SRC);
  }
  const dnnl::convolution_backward_weights::primitive_desc pd(engine, alg, x, w, y, strides, pads,
                                                              pads, forward);
  return primitive_case(pd, {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST}, DNNL_ARG_DIFF_WEIGHTS);
#else
  const ps_dims_t strides = {stride, stride}, pads = {pad, pad};
  const auto alg = ps_convolution_auto;
  ps_convolution_desc_t op;
  if (pass == "forward") {
    ok(ps_convolution_forward_desc_init(&op, ps_forward_inference, alg, &x, &w, nullptr, &y,
                                        strides, pads, pads, ps_padding_zero));
    return primitive_case(&op, {PS_ARG_SRC, PS_ARG_WEIGHTS}, PS_ARG_DST);
  }
  if (pass == "data") {
    ok(ps_convolution_backward_data_desc_init(&op, alg, &x, &w, &y, strides, pads, pads,
                                              ps_padding_zero));
    return primitive_case(&op, {PS_ARG_DIFF_DST, PS_ARG_WEIGHTS}, PS_ARG_DIFF_SRC);
  }
  ok(ps_convolution_backward_weights_desc_init(&op, alg, &x, &w, nullptr, &y, strides, pads, pads,
                                               ps_padding_zero));
  return primitive_case(&op, {PS_ARG_SRC, PS_ARG_DIFF_DST}, PS_ARG_DIFF_WEIGHTS);
#endif
}
