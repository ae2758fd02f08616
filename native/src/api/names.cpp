// The names of enum values. A switch without a default lets the compiler find any that is missing.
#include "tensor/descriptor.h"

#define NAME(name) \
  case ps_##name: return #name;
#define SUFFIX(prefix, name) \
  case ps_##prefix##_##name: return #name;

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
    NAME(f32) NAME(s32) NAME(s16) NAME(s8) NAME(u8) NAME(s64) NAME(boolean) NAME(bf16) NAME(f16)
    NAME(f64) NAME(u16) NAME(u32) NAME(u64)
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
    NAME(reduction) NAME(layer_normalization) NAME(gather) NAME(attention) NAME(chain)
    NAME(block_matmul) NAME(embedding)
    NAME(prefix_product) NAME(nonzero) NAME(non_max_suppression) NAME(fft) NAME(grid_sample)
    NAME(roi_pooling)
    NAME(prefix_sum) NAME(prelu) NAME(resampling) NAME(top_k) NAME(scatter) NAME(dynamic_quantization)
    NAME(random)
    NAME(tree_ensemble) NAME(search_sorted) NAME(pairwise_coupling) NAME(rotary_embedding)
  }
  return "unknown prim_kind";
}

const char* ps_alg_kind2str(ps_alg_kind_t alg_kind) {
  switch (alg_kind) {
    case ps_alg_kind_undef: return "undef";
    NAME(convolution_direct) NAME(convolution_winograd) NAME(convolution_auto)
    NAME(deconvolution_direct) NAME(deconvolution_winograd)
    NAME(eltwise_relu) NAME(eltwise_tanh) NAME(eltwise_elu) NAME(eltwise_square) NAME(eltwise_abs)
    NAME(eltwise_sqrt) NAME(eltwise_linear) NAME(eltwise_bounded_relu) NAME(eltwise_soft_relu)
    NAME(eltwise_hardsigmoid) NAME(eltwise_logistic) NAME(eltwise_exp) NAME(eltwise_gelu_tanh)
    NAME(eltwise_swish) NAME(eltwise_log) NAME(eltwise_clip) NAME(eltwise_pow)
    NAME(eltwise_gelu_erf) NAME(eltwise_round) NAME(eltwise_mish) NAME(eltwise_hardswish)
    NAME(eltwise_erf) NAME(eltwise_floor) NAME(eltwise_ceil) NAME(eltwise_sin) NAME(eltwise_cos)
    NAME(eltwise_atan) NAME(eltwise_expm1) NAME(eltwise_log1p)
    NAME(eltwise_soft_relu_v2) NAME(eltwise_clip_v2) NAME(eltwise_logsigmoid)
    NAME(eltwise_relu_use_dst_for_bwd) NAME(eltwise_tanh_use_dst_for_bwd)
    NAME(eltwise_elu_use_dst_for_bwd) NAME(eltwise_sqrt_use_dst_for_bwd)
    NAME(eltwise_logistic_use_dst_for_bwd) NAME(eltwise_exp_use_dst_for_bwd)
    NAME(eltwise_clip_v2_use_dst_for_bwd)
    NAME(pooling_max) NAME(pooling_avg_include_padding) NAME(pooling_avg_exclude_padding)
    NAME(lrn_across_channels) NAME(lrn_within_channel)
    NAME(vanilla_rnn) NAME(vanilla_lstm) NAME(vanilla_gru) NAME(lbr_gru) NAME(vanilla_augru)
    NAME(lbr_augru)
    NAME(grid_sample_nearest) NAME(grid_sample_linear) NAME(grid_sample_cubic)
    NAME(roi_align_avg) NAME(roi_align_max) NAME(roi_pool_max)
    NAME(search_lower_bound) NAME(search_find) NAME(search_require)
    NAME(resampling_nearest) NAME(resampling_linear) NAME(resampling_nearest_align_corners)
    NAME(resampling_linear_align_corners)
    NAME(binary_add) NAME(binary_mul) NAME(binary_max) NAME(binary_min) NAME(binary_div)
    NAME(binary_sub) NAME(binary_ge) NAME(binary_gt) NAME(binary_le) NAME(binary_lt)
    NAME(binary_eq) NAME(binary_ne) NAME(binary_select)
    NAME(binary_pow) NAME(binary_mod) NAME(binary_fmod) NAME(binary_and) NAME(binary_or)
    NAME(binary_xor) NAME(binary_shift_left) NAME(binary_shift_right)
    NAME(reduction_max) NAME(reduction_min) NAME(reduction_sum) NAME(reduction_mul)
    NAME(reduction_mean) NAME(reduction_norm_lp_max) NAME(reduction_norm_lp_sum)
    NAME(reduction_norm_lp_power_p_max) NAME(reduction_norm_lp_power_p_sum)
    NAME(softmax_accurate) NAME(softmax_log) NAME(softmax_nan_as_zero)
  }
  return "unknown alg_kind";
}

const char* ps_fmt_kind2str(ps_format_kind_t kind) {
  switch (kind) {
    SUFFIX(format_kind, undef) SUFFIX(format_kind, any) SUFFIX(format_kind, blocked)
    SUFFIX(format_kind, wino) SUFFIX(format_kind, rnn_packed)
  }
  return "unknown fmt_kind";
}

const char* ps_rnn_flags2str(ps_rnn_flags_t flags) {
  switch (flags) {
    SUFFIX(rnn_flags, undef)
  }
  return "unknown rnn_flags";
}

const char* ps_rnn_direction2str(ps_rnn_direction_t direction) {
  switch (direction) {
    NAME(unidirectional_left2right) NAME(unidirectional_right2left) NAME(bidirectional_concat)
    NAME(bidirectional_sum)
  }
  return "unknown rnn_direction";
}

const char* ps_engine_kind2str(ps_engine_kind_t kind) {
  switch (kind) {
    case ps_any_engine: return "any"; NAME(cpu) NAME(gpu)
  }
  return "unknown engine_kind";
}

const char* ps_fpmath_mode2str(ps_fpmath_mode_t mode) {
  switch (mode) {
    SUFFIX(fpmath_mode, strict) SUFFIX(fpmath_mode, bf16) SUFFIX(fpmath_mode, f16)
    SUFFIX(fpmath_mode, any) SUFFIX(fpmath_mode, tf32)
  }
  return "unknown fpmath_mode";
}

const char* ps_scratchpad_mode2str(ps_scratchpad_mode_t mode) {
  switch (mode) {
    SUFFIX(scratchpad_mode, library) SUFFIX(scratchpad_mode, user)
  }
  return "unknown scratchpad_mode";
}

const char* ps_cpu_isa2str(ps_cpu_isa_t isa) {
  switch (isa) {
    NAME(cpu_isa_all) NAME(cpu_isa_sse41) NAME(cpu_isa_avx) NAME(cpu_isa_avx2)
    NAME(cpu_isa_avx512_mic) NAME(cpu_isa_avx512_mic_4ops) NAME(cpu_isa_avx512_core)
    NAME(cpu_isa_avx512_core_vnni) NAME(cpu_isa_avx512_core_bf16) NAME(cpu_isa_avx512_core_fp16)
    NAME(cpu_isa_avx512_core_amx) NAME(cpu_isa_avx2_vnni)
  }
  return "unknown cpu_isa";
}

const char* ps_cpu_isa_hints2str(ps_cpu_isa_hints_t hints) {
  switch (hints) {
    NAME(cpu_isa_no_hints) NAME(cpu_isa_prefer_ymm)
  }
  return "unknown cpu_isa_hints";
}

const char* ps_runtime2str(unsigned runtime) {
  switch (runtime) {
    case PS_RUNTIME_NONE: return "none";
    case PS_RUNTIME_SEQ: return "sequential";
    case PS_RUNTIME_OMP: return "OpenMP";
    case PS_RUNTIME_TBB: return "TBB";
    case PS_RUNTIME_THREADPOOL: return "threadpool";
    case PS_RUNTIME_OCL: return "OpenCL";
    case PS_RUNTIME_SYCL: return "DPC++";
  }
  return "unknown";
}

const char* primserve::name_of(ps_memory_format_t format) {
  switch (format) {
    case ps_format_undef: return "undef"; case ps_format_last: break; NAME(any) NAME(blocked)
    NAME(x) NAME(nc) NAME(ncw) NAME(nwc) NAME(nchw) NAME(nhwc) NAME(chwn) NAME(ncdhw) NAME(ndhwc)
    NAME(oi) NAME(io) NAME(oiw) NAME(wio) NAME(oihw) NAME(hwio) NAME(ihwo) NAME(iohw) NAME(oidhw)
    NAME(dhwio) NAME(goiw) NAME(goihw) NAME(hwigo) NAME(giohw) NAME(goidhw) NAME(ntc) NAME(tnc)
    NAME(ldsnc) NAME(ldigo) NAME(ldgoi) NAME(ldgo) NAME(nCw8c) NAME(nCw16c) NAME(nChw8c)
    NAME(nChw16c) NAME(nCdhw8c) NAME(nCdhw16c) NAME(Owi8o) NAME(OIw8i8o) NAME(OIw8o8i)
    NAME(OIw16i16o) NAME(OIw16o16i) NAME(Oiw16o) NAME(Owi16o) NAME(OIw8i16o2i) NAME(OIw8o16i2o)
    NAME(IOw16o16i) NAME(hwio_s8s8) NAME(oIhw8i) NAME(oIhw16i) NAME(OIhw8i8o) NAME(OIhw16i16o)
    NAME(OIhw4i16o4i) NAME(OIhw4i16o4i_s8s8) NAME(OIhw8i16o2i) NAME(OIhw8o16i2o) NAME(OIhw8o8i)
    NAME(OIhw16o16i) NAME(IOhw16o16i) NAME(Oihw8o) NAME(Oihw16o) NAME(Ohwi8o) NAME(Ohwi16o)
    NAME(OhIw16o4i) NAME(oIdhw8i) NAME(oIdhw16i) NAME(OIdhw8i8o) NAME(OIdhw8o8i) NAME(Odhwi8o)
    NAME(OIdhw16i16o) NAME(OIdhw16o16i) NAME(Oidhw16o) NAME(Odhwi16o) NAME(OIdhw8i16o2i)
    NAME(gOwi8o) NAME(gOIw8o8i) NAME(gOIw8i8o) NAME(gOIw16i16o) NAME(gOIw16o16i) NAME(gOiw16o)
    NAME(gOwi16o) NAME(gOIw8i16o2i) NAME(gOIw8o16i2o) NAME(gIOw16o16i) NAME(hwigo_s8s8)
    NAME(gOIhw8i8o) NAME(gOIhw16i16o) NAME(gOIhw4i16o4i) NAME(gOIhw4i16o4i_s8s8) NAME(gOIhw8i16o2i)
    NAME(gOIhw8o16i2o) NAME(gOIhw8o8i) NAME(gOIhw16o16i) NAME(gIOhw16o16i) NAME(gOihw8o)
    NAME(gOihw16o) NAME(gOhwi8o) NAME(gOhwi16o) NAME(Goihw8g) NAME(Goihw16g) NAME(gOhIw16o4i)
    NAME(gOIdhw8i8o) NAME(gOIdhw8o8i) NAME(gOdhwi8o) NAME(gOIdhw8i16o2i) NAME(gOIdhw16i16o)
    NAME(gOIdhw16o16i) NAME(gOidhw16o) NAME(gOdhwi16o) NAME(wino_fmt) NAME(rnn_packed) NAME(nCw4c)
    NAME(nChw4c) NAME(nCdhw4c) NAME(Owi4o) NAME(Oiw4o) NAME(OIw4i4o) NAME(OIw4i16o4i)
    NAME(OIw4i16o4i_s8s8) NAME(Ohwi4o) NAME(Oihw4o) NAME(OIhw4i4o) NAME(Odhwi4o) NAME(Oidhw4o)
    NAME(OIdhw4i4o) NAME(gOwi4o) NAME(gOiw4o) NAME(gOIw4i4o) NAME(gOIw4i16o4i)
    NAME(gOIw4i16o4i_s8s8) NAME(Goiw16g) NAME(Goiw16g_s8s8) NAME(gOhwi4o) NAME(gOihw4o)
    NAME(gOIhw4i4o) NAME(gOIhw4o4i) NAME(gOIhw4o4i_s8s8) NAME(gOIhw2i8o4i) NAME(gOIhw2i8o4i_s8s8)
    NAME(Goihw16g_s8s8) NAME(gOdhwi4o) NAME(gOidhw4o) NAME(gOIdhw4i4o) NAME(byte_panels)
  }
  return nullptr;
}
// clang-format on
