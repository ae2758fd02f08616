// The names of enum values. A switch without a default lets the compiler find any that is missing.
#include "primserve.h"

#define NAME(name) \
  case ps_##name: return #name;

// clang-format off
const char* ps_status2str(ps_status_t status) {
  switch (status) {
    NAME(success) NAME(out_of_memory) NAME(try_again) NAME(invalid_arguments) NAME(not_ready)
    NAME(unimplemented) NAME(iterator_ends) NAME(runtime_error) NAME(not_required)
  }
  return "unknown status";
}

const char* ps_dt2str(ps_data_type_t data_type) {
  switch (data_type) {
    case ps_data_type_undef: return "undef";
    NAME(f32) NAME(s32) NAME(s16) NAME(s8) NAME(u8) NAME(s64) NAME(boolean)
  }
  return "unknown dt";
}

const char* ps_prop_kind2str(ps_prop_kind_t prop_kind) {
  switch (prop_kind) {
    case ps_prop_kind_undef: return "undef";
    NAME(forward_training) NAME(forward_inference) NAME(backward) NAME(backward_data)
    NAME(backward_weights) NAME(backward_bias)
  }
  return "unknown prop_kind";
}

const char* ps_prim_kind2str(ps_primitive_kind_t kind) {
  switch (kind) {
    case ps_undefined_primitive: return "undef";
    NAME(memory) NAME(view) NAME(reorder) NAME(shuffle) NAME(concat) NAME(concat_inplace) NAME(sum)
    NAME(convolution) NAME(deconvolution) NAME(eltwise) NAME(softmax) NAME(pooling) NAME(lrn)
    NAME(batch_normalization) NAME(inner_product) NAME(rnn) NAME(matmul) NAME(binary)
    NAME(reduction) NAME(layer_normalization) NAME(gather) NAME(attention) NAME(chain) NAME(prefix_sum)
  }
  return "unknown prim_kind";
}

const char* ps_alg_kind2str(ps_alg_kind_t alg_kind) {
  switch (alg_kind) {
    case ps_alg_kind_undef: return "undef";
    NAME(convolution_direct) NAME(convolution_winograd) NAME(convolution_auto)
    NAME(eltwise_relu) NAME(eltwise_tanh) NAME(eltwise_elu) NAME(eltwise_square) NAME(eltwise_abs)
    NAME(eltwise_sqrt) NAME(eltwise_linear) NAME(eltwise_bounded_relu) NAME(eltwise_soft_relu)
    NAME(eltwise_hardsigmoid) NAME(eltwise_logistic) NAME(eltwise_exp) NAME(eltwise_gelu_tanh)
    NAME(eltwise_swish) NAME(eltwise_log) NAME(eltwise_clip) NAME(eltwise_pow)
    NAME(eltwise_gelu_erf) NAME(eltwise_round) NAME(eltwise_mish) NAME(eltwise_hardswish)
    NAME(eltwise_erf) NAME(eltwise_floor) NAME(eltwise_ceil) NAME(eltwise_sin) NAME(eltwise_cos)
    NAME(pooling_max) NAME(pooling_avg_include_padding) NAME(pooling_avg_exclude_padding)
    NAME(lrn_across_channels) NAME(lrn_within_channel)
    NAME(binary_add) NAME(binary_mul) NAME(binary_max) NAME(binary_min) NAME(binary_div)
    NAME(binary_sub) NAME(binary_ge) NAME(binary_gt) NAME(binary_le) NAME(binary_lt)
    NAME(binary_eq) NAME(binary_ne) NAME(binary_select)
    NAME(reduction_max) NAME(reduction_min) NAME(reduction_sum) NAME(reduction_mul)
    NAME(reduction_mean)
    NAME(softmax_accurate) NAME(softmax_log) NAME(softmax_nan_as_zero)
  }
  return "unknown alg_kind";
}
// clang-format on
