/* primserve: deep-learning primitives for CPUs.
 *
 * The flow is: memory descriptors -> operation descriptor -> primitive descriptor (one
 * implementation, layouts fixed) -> primitive -> execution. Names, arguments and enum values follow
 * the C API of MKL-DNN 0.18, and oneDNN 2.7 for the primitives that came later.
 *
 * A function that fails returns a status and leaves its reason in ps_last_error(). Destroying NULL
 * succeeds. Primitives are immutable: any number of threads may execute one at the same time.
 */
#ifndef PRIMSERVE_H
#define PRIMSERVE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#pragma GCC visibility push(default)
#endif

/* ---- Enumerations ---------------------------------------------------------------------------- */

typedef enum {
  ps_success = 0,
  ps_out_of_memory = 1,
  ps_try_again = 2,
  ps_invalid_arguments = 3,
  ps_not_ready = 4,
  ps_unimplemented = 5,
  ps_iterator_ends = 6,
  ps_runtime_error = 7,
  ps_not_required = 8
} ps_status_t;

typedef enum {
  ps_data_type_undef = 0,
  ps_f32 = 1,
  ps_s32 = 2,
  ps_s16 = 4,
  ps_s8 = 5,
  ps_u8 = 6,
  ps_bf16 = 7, /* this and f16 are for storage, and for weights. Only matmul takes f16 ones */
  ps_s64 = 16,
  ps_boolean = 17, /* one byte, 0 or 1 */
  ps_f16 = 18,
  ps_f64 = 19,
  ps_u16 = 20,
  ps_u32 = 21,
  ps_u64 = 22
} ps_data_type_t;

typedef enum { ps_round_nearest = 1, ps_round_down = 2 } ps_round_mode_t;

/* A name lists the dimensions outermost first. A capital is a dimension split into blocks, and
 * the trailing pairs of size and letter are the inside of a block. `dims` stay in logical order
 * whatever the format. In an _s8s8 format, s8 weights are followed by one s32 for each (padded)
 * output channel, which a reorder sets to -128 times the sum of that channel's weights. */
typedef enum {
  ps_format_undef = 0,
  ps_any,     /* the primitive descriptor chooses */
  ps_blocked, /* a layout without a name: see the blocking descriptor */
  /* clang-format off */
  ps_x, ps_nc, ps_ncw, ps_nwc, ps_nchw, ps_nhwc, ps_chwn, ps_ncdhw, ps_ndhwc, ps_oi, ps_io, ps_oiw,
  ps_wio, ps_oihw, ps_hwio, ps_ihwo, ps_iohw, ps_oidhw, ps_dhwio, ps_goiw, ps_goihw, ps_hwigo,
  ps_giohw, ps_goidhw, ps_ntc, ps_tnc, ps_ldsnc, ps_ldigo, ps_ldgoi, ps_ldgo, ps_nCw8c, ps_nCw16c,
  ps_nChw8c, ps_nChw16c, ps_nCdhw8c, ps_nCdhw16c,
  ps_Owi8o, ps_OIw8i8o, ps_OIw8o8i, ps_OIw16i16o, ps_OIw16o16i, ps_Oiw16o, ps_Owi16o, ps_OIw8i16o2i,
  ps_OIw8o16i2o, ps_IOw16o16i, ps_hwio_s8s8, ps_oIhw8i, ps_oIhw16i, ps_OIhw8i8o, ps_OIhw16i16o,
  ps_OIhw4i16o4i, ps_OIhw4i16o4i_s8s8, ps_OIhw8i16o2i, ps_OIhw8o16i2o, ps_OIhw8o8i, ps_OIhw16o16i,
  ps_IOhw16o16i, ps_Oihw8o, ps_Oihw16o, ps_Ohwi8o, ps_Ohwi16o, ps_OhIw16o4i, ps_oIdhw8i,
  ps_oIdhw16i, ps_OIdhw8i8o, ps_OIdhw8o8i, ps_Odhwi8o, ps_OIdhw16i16o, ps_OIdhw16o16i, ps_Oidhw16o,
  ps_Odhwi16o, ps_OIdhw8i16o2i, ps_gOwi8o, ps_gOIw8o8i, ps_gOIw8i8o, ps_gOIw16i16o, ps_gOIw16o16i,
  ps_gOiw16o, ps_gOwi16o, ps_gOIw8i16o2i, ps_gOIw8o16i2o, ps_gIOw16o16i, ps_hwigo_s8s8,
  ps_gOIhw8i8o, ps_gOIhw16i16o, ps_gOIhw4i16o4i, ps_gOIhw4i16o4i_s8s8, ps_gOIhw8i16o2i,
  ps_gOIhw8o16i2o, ps_gOIhw8o8i, ps_gOIhw16o16i, ps_gIOhw16o16i, ps_gOihw8o, ps_gOihw16o,
  ps_gOhwi8o, ps_gOhwi16o, ps_Goihw8g, ps_Goihw16g, ps_gOhIw16o4i, ps_gOIdhw8i8o, ps_gOIdhw8o8i,
  ps_gOdhwi8o, ps_gOIdhw8i16o2i, ps_gOIdhw16i16o, ps_gOIdhw16o16i, ps_gOidhw16o, ps_gOdhwi16o,
  ps_wino_fmt, ps_rnn_packed, /* opaque in 0.18; no primitive here asks for them */
  ps_nCw4c, ps_nChw4c, ps_nCdhw4c, ps_Owi4o, ps_Oiw4o, ps_OIw4i4o, ps_OIw4i16o4i,
  ps_OIw4i16o4i_s8s8, ps_Ohwi4o, ps_Oihw4o, ps_OIhw4i4o, ps_Odhwi4o, ps_Oidhw4o, ps_OIdhw4i4o,
  ps_gOwi4o, ps_gOiw4o, ps_gOIw4i4o, ps_gOIw4i16o4i, ps_gOIw4i16o4i_s8s8, ps_Goiw16g,
  ps_Goiw16g_s8s8, ps_gOhwi4o, ps_gOihw4o, ps_gOIhw4i4o, ps_gOIhw4o4i, ps_gOIhw4o4i_s8s8,
  ps_gOIhw2i8o4i, ps_gOIhw2i8o4i_s8s8, ps_Goihw16g_s8s8, ps_gOdhwi4o, ps_gOidhw4o, ps_gOIdhw4i4o,
  /* clang-format on */
  /* s8 weights and their compensation: only `any` gives it, and only a reorder fills it */
  ps_byte_panels,
  ps_format_last
} ps_memory_format_t;

/* Only a grid sample takes another kind than zeros. */
typedef enum { ps_padding_zero = 0, ps_padding_border, ps_padding_reflection } ps_padding_kind_t;

typedef enum {
  ps_prop_kind_undef = 0,
  ps_forward_training = 64,
  ps_forward_inference = 96,
  ps_forward = ps_forward_training,
  ps_forward_scoring = ps_forward_inference,
  ps_backward = 128,
  ps_backward_data = 160,
  ps_backward_weights = 192,
  ps_backward_bias = 193
} ps_prop_kind_t;

typedef enum {
  ps_undefined_primitive = 0,
  ps_memory,
  ps_view,
  ps_reorder,
  ps_shuffle,
  ps_concat,
  ps_concat_inplace,
  ps_sum,
  ps_convolution,
  ps_deconvolution,
  ps_eltwise,
  ps_softmax,
  ps_pooling,
  ps_lrn,
  ps_batch_normalization,
  ps_inner_product,
  ps_rnn,
  ps_matmul,
  ps_binary,
  ps_reduction,
  ps_layer_normalization,
  ps_gather,
  ps_attention,
  ps_chain,
  ps_prefix_sum,
  ps_prelu,
  ps_resampling,
  ps_top_k,
  ps_scatter,
  ps_dynamic_quantization,
  ps_random,
  ps_block_matmul,
  ps_prefix_product,
  ps_nonzero,
  ps_non_max_suppression,
  ps_fft,
  ps_grid_sample,
  ps_roi_pooling,
  ps_tree_ensemble,
  ps_search_sorted,
  ps_pairwise_coupling,
  ps_rotary_embedding,
  ps_embedding
} ps_primitive_kind_t;

typedef enum {
  ps_alg_kind_undef = 0,
  ps_convolution_direct = 0x1,
  ps_convolution_winograd = 0x2,
  ps_convolution_auto = 0x3,
  ps_deconvolution_direct = 0xa,
  ps_deconvolution_winograd = 0xb,
  ps_eltwise_relu = 0x1f,         /* x > 0 ? x : alpha x */
  ps_eltwise_tanh = 0x2f,         /* tanh x */
  ps_eltwise_elu = 0x3f,          /* x > 0 ? x : alpha (e^x - 1) */
  ps_eltwise_square = 0x4f,       /* x^2 */
  ps_eltwise_abs = 0x5f,          /* |x| */
  ps_eltwise_sqrt = 0x6f,         /* x > 0 ? sqrt x : 0 */
  ps_eltwise_linear = 0x7f,       /* alpha x + beta */
  ps_eltwise_bounded_relu = 0x8f, /* x clamped to [0, alpha] */
  ps_eltwise_soft_relu = 0x9f,    /* ln(1 + e^x) */
  ps_eltwise_soft_relu_v2 = 0xa0, /* ln(1 + e^(alpha x)) / alpha */
  ps_eltwise_hardsigmoid = 0xa1,  /* alpha x + beta, clamped to [0, 1] */
  ps_eltwise_logistic = 0xaf,     /* 1 / (1 + e^-x) */
  ps_eltwise_exp = 0xbf,          /* e^x */
  ps_eltwise_gelu_tanh = 0xcf,    /* GELU, by its tanh approximation */
  ps_eltwise_swish = 0xdf,        /* x logistic(alpha x) */
  ps_eltwise_log = 0xef,          /* ln x */
  ps_eltwise_clip = 0xff,         /* x clamped to [alpha, beta] */
  ps_eltwise_clip_v2 = 0x10,      /* as clip, but its gradient at beta is 0 */
  ps_eltwise_pow = 0x20,          /* alpha x^beta */
  ps_eltwise_gelu_erf = 0x30,     /* x (1 + erf(x / sqrt 2)) / 2 */
  ps_eltwise_round = 0x40,        /* nearest integer, ties to even */
  ps_eltwise_logsigmoid = 0x50,   /* ln logistic(x) */
  ps_eltwise_mish = 0x60,         /* x tanh(ln(1 + e^x)) */
  ps_eltwise_hardswish = 0x70,    /* x clamp(x / 6 + 1 / 2, 0, 1) */
  ps_eltwise_erf = 0x180,         /* erf x */
  ps_eltwise_floor = 0x181,
  ps_eltwise_ceil = 0x182,
  ps_eltwise_sin = 0x183,
  ps_eltwise_cos = 0x184,
  ps_eltwise_atan = 0x185,
  ps_eltwise_expm1 = 0x186, /* e^x - 1 */
  ps_eltwise_log1p = 0x187, /* ln(1 + x) */
  /* The backward pass of these reads dst in place of src. */
  ps_eltwise_relu_use_dst_for_bwd = 0x100,
  ps_eltwise_tanh_use_dst_for_bwd,
  ps_eltwise_elu_use_dst_for_bwd,
  ps_eltwise_sqrt_use_dst_for_bwd,
  ps_eltwise_logistic_use_dst_for_bwd,
  ps_eltwise_exp_use_dst_for_bwd,
  ps_eltwise_clip_v2_use_dst_for_bwd,
  ps_pooling_max = 0x1ff,
  ps_pooling_avg_include_padding = 0x2ff,
  ps_pooling_avg_exclude_padding = 0x3ff,
  ps_pooling_avg = ps_pooling_avg_exclude_padding,
  ps_lrn_across_channels = 0xaff,
  ps_lrn_within_channel = 0xbff,
  ps_vanilla_rnn = 0x1fff,
  ps_vanilla_lstm = 0x2fff,
  ps_vanilla_gru = 0x3fff,
  ps_lbr_gru = 0x4fff,
  ps_gru_linear_before_reset = ps_lbr_gru,
  ps_vanilla_augru = 0x5fff, /* only a name, as is the next */
  ps_lbr_augru = 0x6fff,
  ps_binary_add = 0x1fff0,
  ps_binary_mul,
  ps_binary_max,
  ps_binary_min,
  ps_binary_div, /* integers: rounds toward zero, and a zero divisor gives 0 */
  ps_binary_sub,
  ps_binary_ge, /* comparisons give 0 or 1 */
  ps_binary_gt,
  ps_binary_le,
  ps_binary_lt,
  ps_binary_eq,
  ps_binary_ne,
  ps_binary_select, /* src2 ? src0 : src1 */
  ps_binary_pow,    /* integers: a negative power rounds toward zero */
  ps_binary_mod,    /* the remainder with src1's sign. Integers: a zero divisor gives 0 */
  ps_binary_fmod,   /* the same with src0's sign */
  ps_binary_and,    /* this and the next four work on the bits of integers */
  ps_binary_or,
  ps_binary_xor,
  ps_binary_shift_left,            /* a count outside [0, 64) shifts every bit out */
  ps_binary_shift_right,           /* keeps the sign */
  ps_search_lower_bound = 0x2ff00, /* how many entries are less than the value */
  ps_search_find,                  /* the same if one equals it, or else how many there are */
  ps_search_require,               /* the same, but a value that is absent fails the execution */
  ps_resampling_nearest_align_corners = 0x2ffe0, /* the first and last centres coincide */
  ps_resampling_linear_align_corners,
  ps_grid_sample_nearest = 0x2fe00, /* a tie goes to the even pixel */
  ps_grid_sample_linear,
  ps_grid_sample_cubic,            /* Keys's kernel, with a = -0.75 */
  ps_roi_align_avg = 0x2fe10,      /* the mean of a bin's bilinear samples */
  ps_roi_align_max,                /* the largest of their weighted pixels, as in ONNX */
  ps_roi_pool_max,                 /* the largest pixel of a bin, whose edges are rounded */
  ps_resampling_nearest = 0x2fff0, /* output o lies at input (o + 1 / 2) I / O - 1 / 2 */
  ps_resampling_linear,
  ps_reduction_max = 0x2fff2,
  ps_reduction_min,
  ps_reduction_sum,
  ps_reduction_mul,
  ps_reduction_mean,
  ps_reduction_norm_lp_max, /* only a name, as are the next three */
  ps_reduction_norm_lp_sum,
  ps_reduction_norm_lp_power_p_max,
  ps_reduction_norm_lp_power_p_sum,
  ps_softmax_accurate = 0x30000,
  ps_softmax_log,
  ps_softmax_nan_as_zero /* a row that would be NaN, such as one of only -infinity, gives zeros */
} ps_alg_kind_t;

/* Flags of batch and layer normalisation. */
typedef enum {
  ps_use_global_stats = 0x1, /* mean and variance are inputs */
  ps_use_scaleshift = 0x2,   /* one [2, C] input: scales, then shifts */
  ps_fuse_bn_relu = 0x4,
  ps_use_scale = 0x8,  /* a [C] input, PS_ARG_SCALE */
  ps_use_shift = 0x10, /* a [C] input, PS_ARG_SHIFT */
  ps_rms_norm = 0x20   /* layer normalisation in inference: the mean is taken as 0 */
} ps_batch_normalization_flag_t;

typedef enum { ps_rnn_cell_with_relu = 0x1, ps_rnn_cell_with_clipping = 0x2 } ps_rnn_cell_flags_t;

typedef enum {
  ps_unidirectional_left2right = 0,
  ps_unidirectional_right2left,
  ps_bidirectional_concat,
  ps_bidirectional_sum,
  ps_unidirectional = ps_unidirectional_left2right
} ps_rnn_direction_t;

typedef enum { ps_any_engine = 0, ps_cpu = 1, ps_gpu = 2 /* there is none */ } ps_engine_kind_t;

typedef enum { ps_any_stream = 0, ps_eager = 1, ps_lazy = 2 } ps_stream_kind_t;

/* Numbers are returned by value. Everything else is a pointer that lives as long as the primitive
 * descriptor. */
typedef enum {
  ps_query_undef = 0,
  ps_query_engine,
  ps_query_primitive_kind,
  ps_query_num_of_inputs_s32,
  ps_query_num_of_outputs_s32,
  ps_query_time_estimate_f64,
  ps_query_memory_consumption_s64, /* scratchpad bytes */
  ps_query_impl_info_str,
  ps_query_some_d = 64,
  ps_query_op_d,
  ps_query_memory_d,
  ps_query_convolution_d,
  ps_query_deconvolution_d,
  ps_query_shuffle_d,
  ps_query_eltwise_d,
  ps_query_softmax_d,
  ps_query_pooling_d,
  ps_query_lrn_d,
  ps_query_batch_normalization_d,
  ps_query_inner_product_d,
  ps_query_rnn_d,
  ps_query_matmul_d,
  ps_query_binary_d,
  ps_query_reduction_d,
  ps_query_layer_normalization_d,
  ps_query_gather_d,
  ps_query_attention_d,
  ps_query_prefix_sum_d,
  ps_query_prelu_d,
  ps_query_resampling_d,
  ps_query_top_k_d,
  ps_query_scatter_d,
  ps_query_dynamic_quantization_d,
  ps_query_random_d,
  ps_query_block_matmul_d,
  ps_query_nonzero_d,
  ps_query_non_max_suppression_d,
  ps_query_fft_d,
  ps_query_grid_sample_d,
  ps_query_roi_pooling_d,
  ps_query_tree_ensemble_d,
  ps_query_search_sorted_d,
  ps_query_pairwise_coupling_d,
  ps_query_rotary_embedding_d,
  ps_query_embedding_d,
  ps_query_some_pd = 128,
  ps_query_input_pd,
  ps_query_output_pd,
  ps_query_src_pd,
  ps_query_diff_src_pd,
  ps_query_weights_pd, /* the bias follows the weights: index 1, or 2 in an RNN */
  ps_query_diff_weights_pd,
  ps_query_dst_pd,
  ps_query_diff_dst_pd,
  ps_query_workspace_pd,
  ps_query_exec_arg_pd = 255 /* the index is a PS_ARG_ value */
} ps_query_t;

/* The roles of a primitive's arguments. */
#define PS_ARG_SRC 1
#define PS_ARG_SRC_0 1
#define PS_ARG_FROM 1
#define PS_ARG_SRC_1 2
#define PS_ARG_SRC_2 3
#define PS_ARG_SRC_LAYER 1
#define PS_ARG_SRC_ITER 2
#define PS_ARG_SRC_ITER_C 3
#define PS_ARG_QUERIES 1
#define PS_ARG_KEYS 2
#define PS_ARG_VALUES 3
#define PS_ARG_DST 17
#define PS_ARG_TO 17
#define PS_ARG_DST_0 17
#define PS_ARG_DST_1 18
#define PS_ARG_DST_2 19
#define PS_ARG_DST_LAYER 17
#define PS_ARG_DST_ITER 18
#define PS_ARG_DST_ITER_C 19
#define PS_ARG_WEIGHTS 33
#define PS_ARG_SCALE_SHIFT 33
#define PS_ARG_WEIGHTS_LAYER 33
#define PS_ARG_WEIGHTS_ITER 34
#define PS_ARG_BIAS 41
#define PS_ARG_MEAN 49
#define PS_ARG_VARIANCE 50
#define PS_ARG_SCALE 51
#define PS_ARG_SHIFT 52
#define PS_ARG_MASK 56
#define PS_ARG_LIVE_KEYS 57
#define PS_ARG_LIVE_ROWS 58
#define PS_ARG_LENGTHS 59
#define PS_ARG_PAST_LENGTHS 60
#define PS_ARG_PAGE_TABLES 61
#define PS_ARG_KV_CACHE 62
#define PS_ARG_WORKSPACE 64
#define PS_ARG_SCRATCHPAD 80
#define PS_ARG_DIFF_SRC 129
#define PS_ARG_DIFF_SRC_LAYER 129
#define PS_ARG_DIFF_SRC_ITER 130
#define PS_ARG_DIFF_SRC_ITER_C 131
#define PS_ARG_DIFF_DST 145
#define PS_ARG_DIFF_DST_LAYER 145
#define PS_ARG_DIFF_DST_ITER 146
#define PS_ARG_DIFF_DST_ITER_C 147
#define PS_ARG_DIFF_WEIGHTS 161
#define PS_ARG_DIFF_SCALE_SHIFT 161
#define PS_ARG_DIFF_WEIGHTS_LAYER 161
#define PS_ARG_DIFF_WEIGHTS_ITER 162
#define PS_ARG_DIFF_BIAS 169
#define PS_ARG_DIFF_SCALE 255
#define PS_ARG_DIFF_SHIFT 256
#define PS_ARG_ATTR_OUTPUT_SCALES 513
#define PS_ARG_MULTIPLE_SRC 1024 /* plus the input's index */
#define PS_ARG_MULTIPLE_DST 2048 /* plus the output's index */
#define PS_ARG_SCALES 4096       /* plus the role of the tensor that they scale */
#define PS_ARG_ZERO_POINTS 8192  /* likewise */
#define PS_ARG_POST_OP_SRC 16384 /* plus the index of a binary post-op */
#define PS_ARG_STAGE 32768       /* times the index of a stage of a chain, plus a role */

/* ---- Handles --------------------------------------------------------------------------------- */

typedef struct ps_engine *ps_engine_t;
typedef struct ps_primitive_desc_iterator *ps_primitive_desc_iterator_t;
typedef const struct ps_primitive_desc_iterator *const_ps_primitive_desc_iterator_t;
typedef struct ps_primitive_desc *ps_primitive_desc_t;
typedef const struct ps_primitive_desc *const_ps_primitive_desc_t;
typedef struct ps_primitive_attr *ps_primitive_attr_t;
typedef const struct ps_primitive_attr *const_ps_primitive_attr_t;
typedef struct ps_post_ops *ps_post_ops_t;
typedef const struct ps_post_ops *const_ps_post_ops_t;
typedef struct ps_primitive *ps_primitive_t;
typedef const struct ps_primitive *const_ps_primitive_t;
typedef struct ps_stream *ps_stream_t;
typedef const struct ps_stream *const_ps_stream_t;
typedef struct ps_plan *ps_plan_t;
typedef const struct ps_plan *const_ps_plan_t;
typedef void *ps_op_desc_t;
typedef const void *const_ps_op_desc_t;

/* ---- Library --------------------------------------------------------------------------------- */

typedef struct {
  int major;
  int minor;
  int patch;
  const char *hash; /* the commit, or "unknown" */
} ps_version_t;

/* The result is static. */
const ps_version_t *ps_version(void);

/* Why the calling thread's last failed call failed. Valid until its next failure. */
const char *ps_last_error(void);

/* 0 is silent, 1 prints a line per execution, 2 also per creation. Overrides PRIMSERVE_VERBOSE. */
ps_status_t ps_set_verbose(int level);

/* If not 0, each new primitive writes the machine code of its kernel to ps_dump_KERNEL.N.bin in
 * the working directory, for `objdump -b binary`. Overrides PRIMSERVE_JIT_DUMP. */
ps_status_t ps_set_jit_dump(int dump);

/* Enumerations of oneDNN 2.7 that serve only the functions below. */
typedef ps_memory_format_t ps_format_tag_t;
/* clang-format off */
typedef enum {
  ps_format_kind_undef, ps_format_kind_any, ps_format_kind_blocked, ps_format_kind_wino,
  ps_format_kind_rnn_packed
} ps_format_kind_t;
typedef enum { ps_rnn_flags_undef } ps_rnn_flags_t;
typedef enum {
  ps_fpmath_mode_strict, ps_fpmath_mode_bf16, ps_fpmath_mode_f16, ps_fpmath_mode_any,
  ps_fpmath_mode_tf32
} ps_fpmath_mode_t;
typedef enum { ps_scratchpad_mode_library, ps_scratchpad_mode_user } ps_scratchpad_mode_t;
typedef enum {
  ps_cpu_isa_all = 0x0, ps_cpu_isa_sse41 = 0x1, ps_cpu_isa_avx = 0x3, ps_cpu_isa_avx2 = 0x7,
  ps_cpu_isa_avx512_mic = 0xf, ps_cpu_isa_avx512_mic_4ops = 0x1f, ps_cpu_isa_avx512_core = 0x27,
  ps_cpu_isa_avx512_core_vnni = 0x67, ps_cpu_isa_avx512_core_bf16 = 0xe7,
  ps_cpu_isa_avx512_core_fp16 = 0x1e7, ps_cpu_isa_avx512_core_amx = 0x3e7,
  ps_cpu_isa_avx2_vnni = 0x407
} ps_cpu_isa_t;
typedef enum { ps_cpu_isa_no_hints, ps_cpu_isa_prefer_ymm } ps_cpu_isa_hints_t;
/* clang-format on */
#define PS_RUNTIME_NONE 0
#define PS_RUNTIME_SEQ 1
#define PS_RUNTIME_OMP 2
#define PS_RUNTIME_TBB 4
#define PS_RUNTIME_THREADPOOL 8
#define PS_RUNTIME_OCL 256
#define PS_RUNTIME_SYCL 512

/* Static names of enum values; "unknown ..." for any other number. A format's tag has a, b, c...
 * for its logical dimensions: nChw8c is "aBcd8b". */
const char *ps_status2str(ps_status_t status);
const char *ps_dt2str(ps_data_type_t data_type);
const char *ps_fmt_kind2str(ps_format_kind_t kind);
const char *ps_fmt_tag2str(ps_format_tag_t tag);
const char *ps_prop_kind2str(ps_prop_kind_t prop_kind);
const char *ps_prim_kind2str(ps_primitive_kind_t kind);
const char *ps_alg_kind2str(ps_alg_kind_t alg_kind);
const char *ps_rnn_flags2str(ps_rnn_flags_t flags);
const char *ps_rnn_direction2str(ps_rnn_direction_t direction);
const char *ps_engine_kind2str(ps_engine_kind_t kind);
const char *ps_fpmath_mode2str(ps_fpmath_mode_t mode);
const char *ps_scratchpad_mode2str(ps_scratchpad_mode_t mode);
const char *ps_cpu_isa2str(ps_cpu_isa_t isa);
const char *ps_cpu_isa_hints2str(ps_cpu_isa_hints_t hints);
const char *ps_runtime2str(unsigned runtime);

/* ---- Engines --------------------------------------------------------------------------------- */

/* There is one CPU engine, with index 0. PRIMSERVE_MAX_ISA caps its instruction set. */
size_t ps_engine_get_count(ps_engine_kind_t kind);
ps_status_t ps_engine_create(ps_engine_t *engine, ps_engine_kind_t kind, size_t index);

/* The kind is always ps_cpu. */
ps_status_t ps_engine_get_kind(ps_engine_t engine, ps_engine_kind_t *kind);

/* What was made on the engine may outlive it. */
ps_status_t ps_engine_destroy(ps_engine_t engine);

/* The best instruction set in use: "avx512", "avx2", "neon" or "portable", or with a dot product of
 * bytes "avx512_vnni", "avx2_vnni" or "neon_dot". */
ps_status_t ps_engine_get_isa(ps_engine_t engine, const char **isa);

/* How many threads of the process's one pool a primitive may use. The default is the smaller of
 * CPU affinity and cgroup quota. A change holds for primitive descriptors created after it. */
ps_status_t ps_engine_get_threads(ps_engine_t engine, int *threads);
ps_status_t ps_engine_set_threads(ps_engine_t engine, int threads);

/* Times independent multiply-adds on all the engine's threads, for some tens of milliseconds. */
ps_status_t ps_engine_measure_peak(ps_engine_t engine, double *flops_per_second);

typedef struct {
  ps_primitive_kind_t kind;
  int nalgorithms;
  const ps_alg_kind_t *algorithms;
  int ndata_types;
  const ps_data_type_t *data_types;
  int nimplementations;
  const char *const *implementations; /* best first */
  int nprop_kinds;                    /* 0 if the kind has no propagation kind */
  const ps_prop_kind_t *prop_kinds;
} ps_primitive_info_t;

/* What the engine can run, one kind per index; NULL past the last. The result is static. */
const ps_primitive_info_t *ps_engine_get_primitive_info(ps_engine_t engine, int index);

/* ---- Memory ---------------------------------------------------------------------------------- */

#define PS_MAX_NDIMS 12
#define TENSOR_MAX_DIMS 12

/* Functions take these as pointers, and read only as many values as there are dimensions. */
typedef int ps_dims_t[PS_MAX_NDIMS];
typedef ptrdiff_t ps_strides_t[PS_MAX_NDIMS];

/* An element lies at offset_padding + the sum over dimensions of
 * (i / block) * strides[0] + (i % block) * strides[1], counted in elements. */
typedef struct {
  ps_dims_t block_dims;
  ps_strides_t strides[2];
  ps_dims_t padding_dims; /* rounded up to whole blocks; the padding holds zeros */
  ps_dims_t offset_padding_to_data;
  ptrdiff_t offset_padding;
} ps_blocking_desc_t;

/* With ndims 0 it stands for an absent tensor. */
typedef struct {
  ps_primitive_kind_t primitive_kind;
  int ndims;
  ps_dims_t dims;
  ps_data_type_t data_type;
  ps_memory_format_t format;
  union {
    ps_blocking_desc_t blocking;
  } layout_desc;
} ps_memory_desc_t;

/* ndims 0 or format undef gives the absent tensor. */
ps_status_t ps_memory_desc_init(ps_memory_desc_t *memory_desc, int ndims, const int *dims,
                                ps_data_type_t data_type, ps_memory_format_t format);

/* Strides count elements; 0 repeats an input along a dimension. NULL means row-major. */
ps_status_t ps_memory_desc_init_by_strides(ps_memory_desc_t *memory_desc, int ndims,
                                           const int *dims, ps_data_type_t data_type,
                                           const ptrdiff_t *strides);

/* A memory is a primitive without inputs or outputs, made from this descriptor. */
ps_status_t ps_memory_primitive_desc_create(ps_primitive_desc_t *memory_primitive_desc,
                                            const ps_memory_desc_t *memory_desc,
                                            ps_engine_t engine);

/* A window on a memory, with its strides. Create it with that memory as its one input; it then
 * stands wherever a memory does. On a blocked dimension it starts on a block, and holds whole
 * blocks, less than one, or all the rest; anything else is unimplemented. */
ps_status_t ps_view_primitive_desc_create(ps_primitive_desc_t *view_primitive_desc,
                                          const_ps_primitive_desc_t memory_primitive_desc,
                                          const int *dims, const int *offsets);

/* 1 if both put the same elements at the same places, else 0. */
int ps_memory_primitive_desc_equal(const_ps_primitive_desc_t lhs, const_ps_primitive_desc_t rhs);

/* In bytes, padding included. */
size_t ps_memory_primitive_desc_get_size(const_ps_primitive_desc_t memory_primitive_desc);

/* The caller owns the data. Setting it clears the padding of a blocked layout. */
ps_status_t ps_memory_get_data_handle(const_ps_primitive_t memory, void **handle);
ps_status_t ps_memory_set_data_handle(ps_primitive_t memory, void *handle);

/* ---- Attributes ------------------------------------------------------------------------------ */

/* A result is scale * (accumulator + bias), then the post-ops in order, then rounded and saturated
 * if it is an integer. A primitive that cannot honour an attribute is unimplemented. */
ps_status_t ps_primitive_attr_create(ps_primitive_attr_t *attr);

/* A copy, for the caller to destroy. */
ps_status_t ps_primitive_attr_clone(ps_primitive_attr_t *attr,
                                    const_ps_primitive_attr_t existing_attr);
ps_status_t ps_primitive_attr_destroy(ps_primitive_attr_t attr);

/* How integer results are rounded: to the nearest, ties to even (the default), or down. */
ps_status_t ps_primitive_attr_get_int_output_round_mode(const_ps_primitive_attr_t attr,
                                                        ps_round_mode_t *round_mode);
ps_status_t ps_primitive_attr_set_int_output_round_mode(ps_primitive_attr_t attr,
                                                        ps_round_mode_t round_mode);

/* Bit i of the mask asks for one scale per index of the output's dimension i. */
ps_status_t ps_primitive_attr_get_output_scales(const_ps_primitive_attr_t attr, int *count,
                                                int *mask, const float **scales);
ps_status_t ps_primitive_attr_set_output_scales(ps_primitive_attr_t attr, int count, int mask,
                                                const float *scales);

/* The setter copies the list. The getter lends it, for as long as the attribute lives. */
ps_status_t ps_primitive_attr_get_post_ops(const_ps_primitive_attr_t attr,
                                           const_ps_post_ops_t *post_ops);
ps_status_t ps_primitive_attr_set_post_ops(ps_primitive_attr_t attr, const_ps_post_ops_t post_ops);

/* For an int8 RNN, and the reorders that quantise its tensors. Data: u8 = scale v + shift.
 * Weights: s8 = scale w, with one scale (mask 0) or one per gate and output channel (3 or 24). */
ps_status_t ps_primitive_attr_set_rnn_data_qparams(ps_primitive_attr_t attr, float scale,
                                                   float shift);
ps_status_t ps_primitive_attr_set_rnn_weights_qparams(ps_primitive_attr_t attr, int count, int mask,
                                                      const float *weights_scales);

/* For matmul and attention: only some rows of dst are wanted, and the rest may hold anything
 * afterwards. The boolean flags broadcast to dst, with 1 for its last dimension. They are the
 * argument PS_ARG_LIVE_ROWS, or the last input. */
ps_status_t ps_primitive_attr_set_live_rows(ps_primitive_attr_t attr,
                                            const ps_memory_desc_t *flags_desc);

/* For reorder, binary, and forward pooling, convolution, inner product and matmul: the s8 or u8
 * argument PS_ARG_SRC, _SRC_1, _WEIGHTS or _DST stands for scale * (q - zero point). A result is
 * divided by its scale and rounded, and then its zero point is added. An s32 bias counts in units
 * of the sum, and any other in those of the result.
 *
 * Scales are f32, and positive for max pooling. Zero points have their tensor's type; weights have
 * none. Both broadcast to dst, and either may be NULL. They are the arguments PS_ARG_SCALES + arg
 * and PS_ARG_ZERO_POINTS + arg, or the last inputs, in the order in which they were set. */
ps_status_t ps_primitive_attr_set_quantization(ps_primitive_attr_t attr, int arg,
                                               const ps_memory_desc_t *scales_desc,
                                               const ps_memory_desc_t *zero_points_desc);

/* A list holds at most four post-ops; a fifth is out_of_memory. */
#define PS_MAX_POST_OPS 4
ps_status_t ps_post_ops_create(ps_post_ops_t *post_ops);
ps_status_t ps_post_ops_destroy(ps_post_ops_t post_ops);

/* The length, and the kind of an entry: sum, eltwise, binary, or undefined for a bad index. The
 * get_params functions refuse an entry of another kind. */
int ps_post_ops_len(const_ps_post_ops_t post_ops);
ps_primitive_kind_t ps_post_ops_get_kind(const_ps_post_ops_t post_ops, int index);

/* v += scale * the value that dst held before. */
ps_status_t ps_post_ops_append_sum(ps_post_ops_t post_ops, float scale);
ps_status_t ps_post_ops_get_params_sum(const_ps_post_ops_t post_ops, int index, float *scale);

/* v = scale * alg(v). */
ps_status_t ps_post_ops_append_eltwise(ps_post_ops_t post_ops, float scale, ps_alg_kind_t alg,
                                       float alpha, float beta);
ps_status_t ps_post_ops_get_params_eltwise(const_ps_post_ops_t post_ops, int index, float *scale,
                                           ps_alg_kind_t *alg, float *alpha, float *beta);

/* v = alg(v, src). src has dst's rank, broadcasts to it and does not overlap it. It is the
 * argument PS_ARG_POST_OP_SRC + index, or one more input after the primitive's own. */
ps_status_t ps_post_ops_append_binary(ps_post_ops_t post_ops, ps_alg_kind_t alg,
                                      const ps_memory_desc_t *src_desc);
ps_status_t ps_post_ops_get_params_binary(const_ps_post_ops_t post_ops, int index,
                                          ps_alg_kind_t *alg, const ps_memory_desc_t **src_desc);

/* ---- Operation descriptors ------------------------------------------------------------------- */
/* Shapes that disagree are invalid_arguments here. A valid operation that nothing implements is
 * unimplemented when its primitive descriptor is created. A NULL optional tensor is absent. */

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t diff_src_desc;
  ps_memory_desc_t weights_desc;
  ps_memory_desc_t diff_weights_desc;
  ps_memory_desc_t bias_desc;
  ps_memory_desc_t diff_bias_desc;
  ps_memory_desc_t dst_desc;
  ps_memory_desc_t diff_dst_desc;
  ps_dims_t strides;
  ps_dims_t dilates;
  ps_dims_t padding[2];
  ps_padding_kind_t padding_kind;
  ps_data_type_t accum_data_type;
} ps_convolution_desc_t;

/* src [N, C, ...], weights [O, C, ...] or [G, O / G, C / G, ...], optional bias [O] -> dst, over
 * one to three spatial dimensions. A NULL padding_r equals padding_l. Dilation 0 is dense. */
ps_status_t ps_convolution_forward_desc_init(
    ps_convolution_desc_t *conv_desc, ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
    const ps_memory_desc_t *src_desc, const ps_memory_desc_t *weights_desc,
    const ps_memory_desc_t *bias_desc, const ps_memory_desc_t *dst_desc, const int *strides,
    const int *padding_l, const int *padding_r, ps_padding_kind_t padding_kind);
ps_status_t ps_dilated_convolution_forward_desc_init(
    ps_convolution_desc_t *conv_desc, ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
    const ps_memory_desc_t *src_desc, const ps_memory_desc_t *weights_desc,
    const ps_memory_desc_t *bias_desc, const ps_memory_desc_t *dst_desc, const int *strides,
    const int *dilates, const int *padding_l, const int *padding_r, ps_padding_kind_t padding_kind);

/* diff_dst, weights -> diff_src. */
ps_status_t ps_convolution_backward_data_desc_init(
    ps_convolution_desc_t *conv_desc, ps_alg_kind_t alg_kind, const ps_memory_desc_t *diff_src_desc,
    const ps_memory_desc_t *weights_desc, const ps_memory_desc_t *diff_dst_desc, const int *strides,
    const int *padding_l, const int *padding_r, ps_padding_kind_t padding_kind);
ps_status_t ps_dilated_convolution_backward_data_desc_init(
    ps_convolution_desc_t *conv_desc, ps_alg_kind_t alg_kind, const ps_memory_desc_t *diff_src_desc,
    const ps_memory_desc_t *weights_desc, const ps_memory_desc_t *diff_dst_desc, const int *strides,
    const int *dilates, const int *padding_l, const int *padding_r, ps_padding_kind_t padding_kind);

/* src, diff_dst -> diff_weights, optional diff_bias. */
ps_status_t ps_convolution_backward_weights_desc_init(
    ps_convolution_desc_t *conv_desc, ps_alg_kind_t alg_kind, const ps_memory_desc_t *src_desc,
    const ps_memory_desc_t *diff_weights_desc, const ps_memory_desc_t *diff_bias_desc,
    const ps_memory_desc_t *diff_dst_desc, const int *strides, const int *padding_l,
    const int *padding_r, ps_padding_kind_t padding_kind);
ps_status_t ps_dilated_convolution_backward_weights_desc_init(
    ps_convolution_desc_t *conv_desc, ps_alg_kind_t alg_kind, const ps_memory_desc_t *src_desc,
    const ps_memory_desc_t *diff_weights_desc, const ps_memory_desc_t *diff_bias_desc,
    const ps_memory_desc_t *diff_dst_desc, const int *strides, const int *dilates,
    const int *padding_l, const int *padding_r, ps_padding_kind_t padding_kind);

typedef ps_convolution_desc_t ps_deconvolution_desc_t;

/* The transpose of a convolution: src has the sizes that a convolution of dst would have. The
 * weights are still [O, C, ...] or [G, O / G, C / G, ...], with O the channels of dst. */
ps_status_t ps_deconvolution_forward_desc_init(
    ps_deconvolution_desc_t *conv_desc, ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
    const ps_memory_desc_t *src_desc, const ps_memory_desc_t *weights_desc,
    const ps_memory_desc_t *bias_desc, const ps_memory_desc_t *dst_desc, const int *strides,
    const int *padding_l, const int *padding_r, ps_padding_kind_t padding_kind);
ps_status_t ps_dilated_deconvolution_forward_desc_init(
    ps_deconvolution_desc_t *conv_desc, ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
    const ps_memory_desc_t *src_desc, const ps_memory_desc_t *weights_desc,
    const ps_memory_desc_t *bias_desc, const ps_memory_desc_t *dst_desc, const int *strides,
    const int *dilates, const int *padding_l, const int *padding_r, ps_padding_kind_t padding_kind);

/* diff_dst, weights -> diff_src. */
ps_status_t ps_deconvolution_backward_data_desc_init(
    ps_deconvolution_desc_t *conv_desc, ps_alg_kind_t alg_kind,
    const ps_memory_desc_t *diff_src_desc, const ps_memory_desc_t *weights_desc,
    const ps_memory_desc_t *diff_dst_desc, const int *strides, const int *padding_l,
    const int *padding_r, ps_padding_kind_t padding_kind);
ps_status_t ps_dilated_deconvolution_backward_data_desc_init(
    ps_deconvolution_desc_t *conv_desc, ps_alg_kind_t alg_kind,
    const ps_memory_desc_t *diff_src_desc, const ps_memory_desc_t *weights_desc,
    const ps_memory_desc_t *diff_dst_desc, const int *strides, const int *dilates,
    const int *padding_l, const int *padding_r, ps_padding_kind_t padding_kind);

/* src, diff_dst -> diff_weights, optional diff_bias. */
ps_status_t ps_deconvolution_backward_weights_desc_init(
    ps_deconvolution_desc_t *conv_desc, ps_alg_kind_t alg_kind, const ps_memory_desc_t *src_desc,
    const ps_memory_desc_t *diff_weights_desc, const ps_memory_desc_t *diff_bias_desc,
    const ps_memory_desc_t *diff_dst_desc, const int *strides, const int *padding_l,
    const int *padding_r, ps_padding_kind_t padding_kind);
ps_status_t ps_dilated_deconvolution_backward_weights_desc_init(
    ps_deconvolution_desc_t *conv_desc, ps_alg_kind_t alg_kind, const ps_memory_desc_t *src_desc,
    const ps_memory_desc_t *diff_weights_desc, const ps_memory_desc_t *diff_bias_desc,
    const ps_memory_desc_t *diff_dst_desc, const int *strides, const int *dilates,
    const int *padding_l, const int *padding_r, ps_padding_kind_t padding_kind);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_memory_desc_t data_desc;
  int axis;
  int group_size;
} ps_shuffle_desc_t;

/* src -> dst of the same layout. Transposes the axis, seen as [C / group_size, group_size]. */
ps_status_t ps_shuffle_forward_desc_init(ps_shuffle_desc_t *shuffle_desc, ps_prop_kind_t prop_kind,
                                         const ps_memory_desc_t *data_desc, int axis,
                                         int group_size);

/* diff_dst -> diff_src: the inverse. */
ps_status_t ps_shuffle_backward_desc_init(ps_shuffle_desc_t *shuffle_desc,
                                          const ps_memory_desc_t *diff_data_desc, int axis,
                                          int group_size);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t diff_src_desc;
  ps_memory_desc_t weights_desc;
  ps_memory_desc_t diff_weights_desc;
  ps_memory_desc_t bias_desc;
  ps_memory_desc_t diff_bias_desc;
  ps_memory_desc_t dst_desc;
  ps_memory_desc_t diff_dst_desc;
  ps_data_type_t accum_data_type;
} ps_inner_product_desc_t;

/* src [N, ...], weights [O, ...], optional bias [O] -> dst [N, O]. */
ps_status_t ps_inner_product_forward_desc_init(ps_inner_product_desc_t *ip_desc,
                                               ps_prop_kind_t prop_kind,
                                               const ps_memory_desc_t *src_desc,
                                               const ps_memory_desc_t *weights_desc,
                                               const ps_memory_desc_t *bias_desc,
                                               const ps_memory_desc_t *dst_desc);

/* diff_dst, weights -> diff_src. */
ps_status_t ps_inner_product_backward_data_desc_init(ps_inner_product_desc_t *ip_desc,
                                                     const ps_memory_desc_t *diff_src_desc,
                                                     const ps_memory_desc_t *weights_desc,
                                                     const ps_memory_desc_t *diff_dst_desc);

/* src, diff_dst -> diff_weights, optional diff_bias. */
ps_status_t ps_inner_product_backward_weights_desc_init(ps_inner_product_desc_t *ip_desc,
                                                        const ps_memory_desc_t *src_desc,
                                                        const ps_memory_desc_t *diff_weights_desc,
                                                        const ps_memory_desc_t *diff_bias_desc,
                                                        const ps_memory_desc_t *diff_dst_desc);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t weights_desc;
  ps_memory_desc_t bias_desc;
  ps_memory_desc_t dst_desc;
  ps_data_type_t accum_data_type;
} ps_matmul_desc_t;

/* src [..., M, K], weights [..., K, N], optional bias -> dst [..., M, N]. All have one rank.
 * Leading dimensions of 1 broadcast, and so does any dimension of the bias. Where all tensors are
 * f64, s64 or u64, so are the sums, and integers wrap. */
ps_status_t ps_matmul_desc_init(ps_matmul_desc_t *matmul_desc, const ps_memory_desc_t *src_desc,
                                const ps_memory_desc_t *weights_desc,
                                const ps_memory_desc_t *bias_desc,
                                const ps_memory_desc_t *dst_desc);

/* Weights that are quantised by blocks along K: weight = (code - 2^(bits - 1)) scale + offset.
 * A block is a run of 32-bit words: its f32 scale, its f32 offset if it has one, and its codes. In
 * a word of codes, code i begins at bit 8 (i mod 4) + bits (i div 4). */
typedef struct {
  int bits; /* 2, 4 or 8 */
  int size; /* the weights in a block: a multiple of 16 */
  int has_offsets;
  /* Rounds each block of src to s8, by a scale of its largest magnitude over 127. */
  int int8_src;
} ps_weight_blocks_t;

/* The block types of GGUF files, as runs of 32-bit words. Q4_1, Q5_1, Q4_K and Q5_K have the file's
 * bytes, and Q6_K those and two of padding. The others join two blocks of the file: both f16
 * scales, then the rest of each. In the word of fifth bits of Q5_0 and Q5_1, that of weight i is
 * moved to bit 8 (i mod 4) + i div 4. */
typedef enum {
  ps_ggml_none = 0,
  ps_ggml_q4_0 = 2,
  ps_ggml_q4_1 = 3,
  ps_ggml_q5_0 = 6,
  ps_ggml_q5_1 = 7,
  ps_ggml_q8_0 = 8,
  ps_ggml_q4_k = 12,
  ps_ggml_q5_k = 13,
  ps_ggml_q6_k = 14
} ps_ggml_type_t;

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t weights_desc;
  ps_memory_desc_t bias_desc;
  ps_memory_desc_t dst_desc;
  ps_data_type_t accum_data_type;
  ps_weight_blocks_t blocks; /* unless there is a ggml_type */
  ps_ggml_type_t ggml_type;
  int gated;
} ps_block_matmul_desc_t;

/* As matmul in f32, but the weights are s32 [1, ..., words, N]: each column holds the words of its
 * blocks, and K is a whole number of those. A row's result does not depend on the other rows. */
ps_status_t ps_block_matmul_desc_init(ps_block_matmul_desc_t *matmul_desc,
                                      const ps_memory_desc_t *src_desc,
                                      const ps_memory_desc_t *weights_desc,
                                      const ps_memory_desc_t *bias_desc,
                                      const ps_memory_desc_t *dst_desc,
                                      const ps_weight_blocks_t *blocks);

/* The same for a type of GGUF, with src rounded to s8 in blocks of 32. If `gated`, there is no
 * bias, a column has the words of two matrices in turn, and dst is swish(first) times second. */
ps_status_t ps_ggml_matmul_desc_init(ps_block_matmul_desc_t *matmul_desc,
                                     const ps_memory_desc_t *src_desc,
                                     const ps_memory_desc_t *weights_desc,
                                     const ps_memory_desc_t *bias_desc,
                                     const ps_memory_desc_t *dst_desc, ps_ggml_type_t ggml_type,
                                     int gated);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t indices_desc;
  ps_memory_desc_t weights_desc;
  ps_memory_desc_t dst_desc;
  ps_ggml_type_t ggml_type;
} ps_embedding_desc_t;

/* indices [M], weights [K, N] -> f32 dst [M, K]: the columns of a matmul's weights, which may be in
 * its packed layout. They are f32, bf16 or f16, or else [words, N] of a type of GGUF. The indices
 * are PS_ARG_SRC, and are as for gather. */
ps_status_t ps_embedding_desc_init(ps_embedding_desc_t *embedding_desc,
                                   const ps_memory_desc_t *indices_desc,
                                   const ps_memory_desc_t *weights_desc,
                                   const ps_memory_desc_t *dst_desc, ps_ggml_type_t ggml_type);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t diff_src_desc;
  ps_memory_desc_t dst_desc;
  ps_memory_desc_t diff_dst_desc;
  ps_dims_t strides;
  ps_dims_t kernel;
  ps_dims_t padding[2];
  ps_padding_kind_t padding_kind;
  ps_data_type_t accum_data_type;
  ps_dims_t dilates;
} ps_pooling_desc_t;

/* src [N, C, ...] -> dst, with the sizes of a convolution. Padding never wins a maximum; a
 * window that holds only padding gives -infinity, or an average of 0. */
ps_status_t ps_pooling_forward_desc_init(ps_pooling_desc_t *pool_desc, ps_prop_kind_t prop_kind,
                                         ps_alg_kind_t alg_kind, const ps_memory_desc_t *src_desc,
                                         const ps_memory_desc_t *dst_desc, const int *strides,
                                         const int *kernel, const int *padding_l,
                                         const int *padding_r, ps_padding_kind_t padding_kind);
ps_status_t ps_dilated_pooling_forward_desc_init(
    ps_pooling_desc_t *pool_desc, ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
    const ps_memory_desc_t *src_desc, const ps_memory_desc_t *dst_desc, const int *strides,
    const int *kernel, const int *dilates, const int *padding_l, const int *padding_r,
    ps_padding_kind_t padding_kind);

/* diff_dst, and for a maximum the workspace that forward_training wrote -> diff_src. */
ps_status_t ps_pooling_backward_desc_init(ps_pooling_desc_t *pool_desc, ps_alg_kind_t alg_kind,
                                          const ps_memory_desc_t *diff_src_desc,
                                          const ps_memory_desc_t *diff_dst_desc, const int *strides,
                                          const int *kernel, const int *padding_l,
                                          const int *padding_r, ps_padding_kind_t padding_kind);
ps_status_t ps_dilated_pooling_backward_desc_init(
    ps_pooling_desc_t *pool_desc, ps_alg_kind_t alg_kind, const ps_memory_desc_t *diff_src_desc,
    const ps_memory_desc_t *diff_dst_desc, const int *strides, const int *kernel,
    const int *dilates, const int *padding_l, const int *padding_r, ps_padding_kind_t padding_kind);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t data_desc;
  ps_memory_desc_t diff_data_desc;
  float alpha;
  float beta;
} ps_eltwise_desc_t;

/* src -> dst of the same layout; may run in place. */
ps_status_t ps_eltwise_forward_desc_init(ps_eltwise_desc_t *eltwise_desc, ps_prop_kind_t prop_kind,
                                         ps_alg_kind_t alg_kind, const ps_memory_desc_t *data_desc,
                                         float alpha, float beta);

/* src (dst for a _use_dst_for_bwd algorithm), diff_dst -> diff_src. */
ps_status_t ps_eltwise_backward_desc_init(ps_eltwise_desc_t *eltwise_desc, ps_alg_kind_t alg_kind,
                                          const ps_memory_desc_t *diff_data_desc,
                                          const ps_memory_desc_t *data_desc, float alpha,
                                          float beta);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_memory_desc_t data_desc;
  ps_memory_desc_t weights_desc;
  ps_memory_desc_t diff_data_desc;
  ps_memory_desc_t diff_weights_desc;
} ps_prelu_desc_t;

/* src, weights that broadcast to it -> dst of the same layout: x > 0 ? x : w x. */
ps_status_t ps_prelu_forward_desc_init(ps_prelu_desc_t *prelu_desc, ps_prop_kind_t prop_kind,
                                       const ps_memory_desc_t *data_desc,
                                       const ps_memory_desc_t *weights_desc);

/* src, weights, diff_dst -> diff_src, diff_weights. */
ps_status_t ps_prelu_backward_desc_init(ps_prelu_desc_t *prelu_desc,
                                        const ps_memory_desc_t *data_desc,
                                        const ps_memory_desc_t *weights_desc,
                                        const ps_memory_desc_t *diff_data_desc,
                                        const ps_memory_desc_t *diff_weights_desc);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t diff_src_desc;
  ps_memory_desc_t dst_desc;
  ps_memory_desc_t diff_dst_desc;
  float factors[PS_MAX_NDIMS];
} ps_resampling_desc_t;

/* src [N, C, ...] -> dst, over one to three spatial dimensions. Either dst_desc or the factors,
 * one per spatial dimension, may be NULL. */
ps_status_t ps_resampling_forward_desc_init(ps_resampling_desc_t *resampling_desc,
                                            ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
                                            const float *factors, const ps_memory_desc_t *src_desc,
                                            const ps_memory_desc_t *dst_desc);

/* diff_dst -> diff_src. */
ps_status_t ps_resampling_backward_desc_init(ps_resampling_desc_t *resampling_desc,
                                             ps_alg_kind_t alg_kind, const float *factors,
                                             const ps_memory_desc_t *diff_src_desc,
                                             const ps_memory_desc_t *diff_dst_desc);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t src_desc[3];
  ps_memory_desc_t dst_desc;
} ps_binary_desc_t;

/* src0, src1 -> dst. All have one rank, and a source's dimensions of 1 broadcast. The sources
 * share a type. Integers are computed exactly in 64 bits, and saturate when dst is narrower.
 * Only pow takes two types: it then computes in double, and rounds an integer dst toward zero. */
ps_status_t ps_binary_desc_init(ps_binary_desc_t *binary_desc, ps_alg_kind_t alg_kind,
                                const ps_memory_desc_t *src0_desc,
                                const ps_memory_desc_t *src1_desc,
                                const ps_memory_desc_t *dst_desc);

/* ps_binary_select: src0 where the boolean condition (PS_ARG_SRC_2) holds, else src1. */
ps_status_t ps_select_desc_init(ps_binary_desc_t *binary_desc, const ps_memory_desc_t *src0_desc,
                                const ps_memory_desc_t *src1_desc,
                                const ps_memory_desc_t *condition_desc,
                                const ps_memory_desc_t *dst_desc);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_memory_desc_t data_desc;
  ps_memory_desc_t diff_desc;
  int softmax_axis;
  ps_alg_kind_t alg_kind;
} ps_softmax_desc_t;

/* src -> dst of the same layout, along one axis; may run in place. */
ps_status_t ps_softmax_forward_desc_init(ps_softmax_desc_t *softmax_desc, ps_prop_kind_t prop_kind,
                                         const ps_memory_desc_t *data_desc, int softmax_axis);
ps_status_t ps_softmax_forward_desc_init_v2(ps_softmax_desc_t *softmax_desc,
                                            ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
                                            const ps_memory_desc_t *data_desc, int softmax_axis);

/* dst, diff_dst -> diff_src. */
ps_status_t ps_softmax_backward_desc_init(ps_softmax_desc_t *softmax_desc,
                                          const ps_memory_desc_t *diff_desc,
                                          const ps_memory_desc_t *data_desc, int softmax_axis);
ps_status_t ps_softmax_backward_desc_init_v2(ps_softmax_desc_t *softmax_desc,
                                             ps_alg_kind_t alg_kind,
                                             const ps_memory_desc_t *diff_desc,
                                             const ps_memory_desc_t *data_desc, int softmax_axis);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_memory_desc_t data_desc;
  ps_memory_desc_t diff_data_desc;
  ps_memory_desc_t data_scaleshift_desc;
  ps_memory_desc_t diff_data_scaleshift_desc;
  ps_memory_desc_t mean_desc;
  ps_memory_desc_t variance_desc;
  float batch_norm_epsilon;
  unsigned flags;
} ps_batch_normalization_desc_t;

/* src [N, C, ...], [mean, variance], [scaleshift or scale, shift] -> dst of the same layout,
 * [mean, variance]. Statistics that are not given are computed, and training outputs them. */
ps_status_t ps_batch_normalization_forward_desc_init(ps_batch_normalization_desc_t *bnrm_desc,
                                                     ps_prop_kind_t prop_kind,
                                                     const ps_memory_desc_t *data_desc,
                                                     float epsilon, unsigned flags);

/* src, mean, variance, diff_dst, [scaleshift], [workspace, with fuse_bn_relu] -> diff_src, and for
 * prop_kind backward, unlike backward_data, the gradients of scale and shift. */
ps_status_t ps_batch_normalization_backward_desc_init(ps_batch_normalization_desc_t *bnrm_desc,
                                                      ps_prop_kind_t prop_kind,
                                                      const ps_memory_desc_t *diff_data_desc,
                                                      const ps_memory_desc_t *data_desc,
                                                      float epsilon, unsigned flags);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_memory_desc_t data_desc;
  ps_memory_desc_t diff_data_desc;
  ps_memory_desc_t stat_desc;
  float layer_norm_epsilon;
  unsigned flags;
} ps_layer_normalization_desc_t;

/* As batch normalisation, but over the last axis. The statistics have src's other dimensions; a
 * NULL stat_desc makes them row-major. */
ps_status_t ps_layer_normalization_forward_desc_init(ps_layer_normalization_desc_t *lnrm_desc,
                                                     ps_prop_kind_t prop_kind,
                                                     const ps_memory_desc_t *data_desc,
                                                     const ps_memory_desc_t *stat_desc,
                                                     float epsilon, unsigned flags);

/* As the backward pass of batch normalisation. */
ps_status_t ps_layer_normalization_backward_desc_init(ps_layer_normalization_desc_t *lnrm_desc,
                                                      ps_prop_kind_t prop_kind,
                                                      const ps_memory_desc_t *diff_data_desc,
                                                      const ps_memory_desc_t *data_desc,
                                                      const ps_memory_desc_t *stat_desc,
                                                      float epsilon, unsigned flags);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t dst_desc;
  float p;
  float eps;
} ps_reduction_desc_t;

/* src -> dst, which has 1 for each reduced dimension. No algorithm here reads p or eps. */
ps_status_t ps_reduction_desc_init(ps_reduction_desc_t *reduction_desc, ps_alg_kind_t alg_kind,
                                   const ps_memory_desc_t *src_desc,
                                   const ps_memory_desc_t *dst_desc, float p, float eps);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t indices_desc;
  ps_memory_desc_t dst_desc;
  int axis;
} ps_gather_desc_t;

/* src, s32, s64 or u8 indices (PS_ARG_SRC_1) -> dst, in which the indices' dimensions replace the
 * axis. A negative index counts from the end. One out of range fails the execution with
 * invalid_arguments before anything is written. */
ps_status_t ps_gather_desc_init(ps_gather_desc_t *gather_desc, const ps_memory_desc_t *src_desc,
                                const ps_memory_desc_t *indices_desc,
                                const ps_memory_desc_t *dst_desc, int axis);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t data_desc;
  ps_memory_desc_t diff_data_desc;
  int local_size;
  float lrn_alpha;
  float lrn_beta;
  float lrn_k;
} ps_lrn_desc_t;

/* src [N, C, ...] -> dst of the same layout: x (k + alpha mean(x^2))^-beta. The mean is over
 * (local_size - 1) / 2 neighbours each way, with zeros beyond the edges. */
ps_status_t ps_lrn_forward_desc_init(ps_lrn_desc_t *lrn_desc, ps_prop_kind_t prop_kind,
                                     ps_alg_kind_t alg_kind, const ps_memory_desc_t *data_desc,
                                     int local_size, float alpha, float beta, float k);

/* src, diff_dst -> diff_src. In training, ps_query_workspace_pd gives a workspace that programs
 * for 0.18 expect; it may be bound after the other tensors, and is never used. */
ps_status_t ps_lrn_backward_desc_init(ps_lrn_desc_t *lrn_desc, ps_alg_kind_t alg_kind,
                                      const ps_memory_desc_t *diff_data_desc,
                                      const ps_memory_desc_t *data_desc, int local_size,
                                      float alpha, float beta, float k);

typedef struct {
  ps_alg_kind_t cell_kind;
  ps_alg_kind_t activation_kind;
  unsigned flags;
  float alpha;
  float clipping;
} ps_rnn_cell_desc_t;

/* Only a vanilla RNN has an activation f: eltwise relu, tanh or logistic. */
ps_status_t ps_rnn_cell_desc_init(ps_rnn_cell_desc_t *rnn_cell_desc, ps_alg_kind_t kind,
                                  ps_alg_kind_t f, unsigned int flags, float alpha, float clipping);

/* 1 and 1 for a vanilla RNN, 4 and 2 for an LSTM, 3 and 1 for a GRU; 0 for anything else. */
int ps_rnn_cell_get_gates_count(const ps_rnn_cell_desc_t *rnn_cell_desc);
int ps_rnn_cell_get_states_count(const ps_rnn_cell_desc_t *rnn_cell_desc);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_prop_kind_t prop_kind;
  ps_rnn_cell_desc_t cell_desc;
  ps_rnn_direction_t direction;
  ps_memory_desc_t src_layer_desc;
  ps_memory_desc_t src_iter_desc;
  ps_memory_desc_t weights_layer_desc;
  ps_memory_desc_t weights_iter_desc;
  ps_memory_desc_t bias_desc;
  ps_memory_desc_t dst_layer_desc;
  ps_memory_desc_t dst_iter_desc;
  ps_memory_desc_t diff_src_layer_desc;
  ps_memory_desc_t diff_src_iter_desc;
  ps_memory_desc_t diff_weights_layer_desc;
  ps_memory_desc_t diff_weights_iter_desc;
  ps_memory_desc_t diff_bias_desc;
  ps_memory_desc_t diff_dst_layer_desc;
  ps_memory_desc_t diff_dst_iter_desc;
} ps_rnn_desc_t;

/* src_layer [T, N, C], optional src_iter [L, D, S, N, H], weights_layer [L, D, C, G, H],
 * weights_iter [L, D, H, G, H], optional bias [L, D, G, H] -> dst_layer [T, N, H], optional
 * dst_iter, and in training a workspace. The gates are input, forget, candidate, output (LSTM) or
 * update, reset, candidate (GRU); lbr_gru has a fourth bias. Each direction is its own stack of
 * layers, and the two meet after the last. */
ps_status_t ps_rnn_forward_desc_init(
    ps_rnn_desc_t *rnn_desc, ps_prop_kind_t prop_kind, const ps_rnn_cell_desc_t *rnn_cell_desc,
    ps_rnn_direction_t direction, const ps_memory_desc_t *src_layer_desc,
    const ps_memory_desc_t *src_iter_desc, const ps_memory_desc_t *weights_layer_desc,
    const ps_memory_desc_t *weights_iter_desc, const ps_memory_desc_t *bias_desc,
    const ps_memory_desc_t *dst_layer_desc, const ps_memory_desc_t *dst_iter_desc);

/* The seven forward tensors, diff_dst_layer, [diff_dst_iter], workspace -> diff_src_layer,
 * [diff_src_iter], and the gradients of weights and bias, which are added to what they hold. */
ps_status_t ps_rnn_backward_desc_init(
    ps_rnn_desc_t *rnn_desc, ps_prop_kind_t prop_kind, const ps_rnn_cell_desc_t *rnn_cell_desc,
    ps_rnn_direction_t direction, const ps_memory_desc_t *src_layer_desc,
    const ps_memory_desc_t *src_iter_desc, const ps_memory_desc_t *weights_layer_desc,
    const ps_memory_desc_t *weights_iter_desc, const ps_memory_desc_t *bias_desc,
    const ps_memory_desc_t *dst_layer_desc, const ps_memory_desc_t *dst_iter_desc,
    const ps_memory_desc_t *diff_src_layer_desc, const ps_memory_desc_t *diff_src_iter_desc,
    const ps_memory_desc_t *diff_weights_layer_desc, const ps_memory_desc_t *diff_weights_iter_desc,
    const ps_memory_desc_t *diff_bias_desc, const ps_memory_desc_t *diff_dst_layer_desc,
    const ps_memory_desc_t *diff_dst_iter_desc);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_alg_kind_t softmax_kind;
  ps_memory_desc_t queries_desc;
  ps_memory_desc_t keys_desc;
  ps_memory_desc_t values_desc;
  ps_memory_desc_t mask_desc;
  ps_memory_desc_t live_keys_desc;
  ps_memory_desc_t dst_desc;
  float scale;
  /* A mask value up to this replaces its score, even a NaN. It starts as NaN, so that none does. */
  float mask_threshold;
  /* The fields from here on start as unused. Set them after ps_attention_desc_init. */
  /* A query sees only this many keys before its own, and after it; -1 means all. The last query's
   * own key is the last key. Causal attention has a window_right of 0. */
  int window_left;
  int window_right;
  /* PS_ARG_LENGTHS, s32 [B]: the rows are B sequences end to end, and then one of the rows left
   * over. Each attends only to itself. N must be 1, and L must be S. */
  ps_memory_desc_t lengths_desc;
  /* PS_ARG_BIAS, [1, H, 1, 2 R + 1], in place of a mask: entry R + d is added to the score of a
   * key that lies d after the query's own. Beyond R, the nearest entry is. */
  ps_memory_desc_t relative_bias_desc;
  /* Paged attention takes these three and the lengths, which must add up to L, but no mask, bias
   * or flags, and a window_right of 0. PS_ARG_PAST_LENGTHS, s32 [B], counts the tokens of each
   * sequence that are in the cache. The given keys and values are written after those, and the
   * queries see both. Token t of sequence b is on page [b, t / PS_PAGE_TOKENS] of
   * PS_ARG_PAGE_TABLES, s32 [B, W]. A page that is written must belong to one sequence alone. */
  ps_memory_desc_t past_lengths_desc;
  ps_memory_desc_t page_tables_desc;
  /* PS_ARG_KV_CACHE, an output, f32 or f16 [pages, G, 2, PS_PAGE_TOKENS, D], dense in its last
   * three axes. For each head a page holds the values, and then the keys transposed. The places of
   * later tokens may hold anything. f16 saturates at 65504. */
  ps_memory_desc_t kv_cache_desc;
} ps_attention_desc_t;

#define PS_PAGE_TOKENS 32

/* queries [N, H, L, D], keys [N, G, S, D], values [N, G, S, E] -> dst [N, H, L, E]:
 * softmax(scale queries keys^T + mask) values. The optional mask broadcasts to [N, H, L, S].
 * Keys whose flag is 0 in the optional boolean [N, 1, 1, S] are left out, whatever they hold.
 * G divides H, and each H / G neighbouring heads share their keys and values. A query that sees no
 * key gives zeros. */
ps_status_t ps_attention_desc_init(ps_attention_desc_t *attention_desc, ps_alg_kind_t softmax_kind,
                                   const ps_memory_desc_t *queries_desc,
                                   const ps_memory_desc_t *keys_desc,
                                   const ps_memory_desc_t *values_desc,
                                   const ps_memory_desc_t *mask_desc,
                                   const ps_memory_desc_t *live_keys_desc,
                                   const ps_memory_desc_t *dst_desc, float scale);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t angles_desc;
  ps_memory_desc_t dst_desc;
  int interleaved;
} ps_rotary_embedding_desc_t;

/* src [..., D], cosines (PS_ARG_SRC_1) and sines (PS_ARG_SRC_2) that broadcast to [..., P] -> dst
 * [..., D]: each pair (x, y) becomes (x cos - y sin, y cos + x sin). Pair i is the values 2 i and
 * 2 i + 1 if `interleaved`, and else i and P + i. The values from 2 P on are copied. */
ps_status_t ps_rotary_embedding_desc_init(ps_rotary_embedding_desc_t *rotary_desc,
                                          const ps_memory_desc_t *src_desc,
                                          const ps_memory_desc_t *angles_desc,
                                          const ps_memory_desc_t *dst_desc, int interleaved);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t data_desc;
  int axis;
} ps_prefix_sum_desc_t;

/* src -> dst of the same layout: each element plus all before it along the axis. */
ps_status_t ps_prefix_sum_desc_init(ps_prefix_sum_desc_t *prefix_sum_desc,
                                    const ps_memory_desc_t *data_desc, int axis);

/* The same with products. */
ps_status_t ps_prefix_product_desc_init(ps_prefix_sum_desc_t *prefix_product_desc,
                                        const ps_memory_desc_t *data_desc, int axis);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t dst_desc;
  ps_memory_desc_t count_desc;
} ps_nonzero_desc_t;

/* boolean src [N] -> s64 dst [N], s64 count [1] (PS_ARG_DST_1): the positions of the true values in
 * rising order, followed by -1, and how many there are. */
ps_status_t ps_nonzero_desc_init(ps_nonzero_desc_t *nonzero_desc, const ps_memory_desc_t *src_desc,
                                 const ps_memory_desc_t *dst_desc,
                                 const ps_memory_desc_t *count_desc);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t boxes_desc;
  ps_memory_desc_t scores_desc;
  ps_memory_desc_t thresholds_desc;
  ps_memory_desc_t dst_desc;
  int centered;
} ps_non_max_suppression_desc_t;

/* boxes [B, N, 4], scores [B, C, N] (PS_ARG_SRC_1), thresholds [2] (PS_ARG_SRC_2) -> s64 dst
 * [B, C, K]: for each image and class, the indices of up to K boxes, best first, followed by -1.
 * A box is dropped if its intersection over union with a kept one exceeds the first threshold,
 * which must lie in [0, 1], or if its score does not exceed the second, unless that is NaN. A box
 * is two opposite corners, or if `centered`, its centre and its size. Of equal scores the first
 * comes first. */
ps_status_t ps_non_max_suppression_desc_init(ps_non_max_suppression_desc_t *suppression_desc,
                                             const ps_memory_desc_t *boxes_desc,
                                             const ps_memory_desc_t *scores_desc,
                                             const ps_memory_desc_t *thresholds_desc,
                                             const ps_memory_desc_t *dst_desc, int centered);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t data_desc;
  int inverse;
} ps_fft_desc_t;

/* src [R, N, 2] -> dst of the same layout: the discrete Fourier transform of R rows of N complex
 * numbers, for any N. The inverse divides by N. */
ps_status_t ps_fft_desc_init(ps_fft_desc_t *fft_desc, const ps_memory_desc_t *data_desc,
                             int inverse);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t grid_desc;
  ps_memory_desc_t dst_desc;
  ps_padding_kind_t padding_kind;
  int align_corners;
} ps_grid_sample_desc_t;

/* src [N, C, 1 to 3 axes], grid [N, P, axes] (PS_ARG_SRC_1) -> dst [N, C, P]: src interpolated at
 * P points, whose coordinates come last axis first. -1 and 1 are the outer edges of the end
 * pixels, or with align_corners, their centres. */
ps_status_t ps_grid_sample_desc_init(ps_grid_sample_desc_t *grid_sample_desc,
                                     ps_alg_kind_t alg_kind, const ps_memory_desc_t *src_desc,
                                     const ps_memory_desc_t *grid_desc,
                                     const ps_memory_desc_t *dst_desc,
                                     ps_padding_kind_t padding_kind, int align_corners);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t rois_desc;
  ps_memory_desc_t indices_desc;
  ps_memory_desc_t dst_desc;
  float spatial_scale;
  int sampling_ratio;
  int half_pixel;
} ps_roi_pooling_desc_t;

/* src [N, C, H, W], rois [R, 4] (PS_ARG_SRC_1), s64 image indices [R] (PS_ARG_SRC_2) -> dst
 * [R, C, h, w]: each region (x1, y1, x2, y2), times spatial_scale, pooled in h x w bins. RoI align
 * takes sampling_ratio (up to 64) samples along each side of a bin, or for 0, one per pixel.
 * half_pixel moves a region back by half a pixel; without it, a region covers at least one pixel.
 * An image index out of range fails the execution. */
ps_status_t ps_roi_pooling_desc_init(ps_roi_pooling_desc_t *roi_pooling_desc,
                                     ps_alg_kind_t alg_kind, const ps_memory_desc_t *src_desc,
                                     const ps_memory_desc_t *rois_desc,
                                     const ps_memory_desc_t *indices_desc,
                                     const ps_memory_desc_t *dst_desc, float spatial_scale,
                                     int sampling_ratio, int half_pixel);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t dst_desc;
  ps_memory_desc_t indices_desc;
  int axis;
} ps_top_k_desc_t;

/* src -> dst, s64 indices (PS_ARG_DST_1): the largest (ps_reduction_max) or smallest
 * (ps_reduction_min) values along the axis, best first, as many as dst has room for. Of equal
 * values the first comes first, and NaN counts as the largest. */
ps_status_t ps_top_k_desc_init(ps_top_k_desc_t *top_k_desc, ps_alg_kind_t alg_kind,
                               const ps_memory_desc_t *src_desc, const ps_memory_desc_t *dst_desc,
                               const ps_memory_desc_t *indices_desc, int axis);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t data_desc;
  ps_memory_desc_t indices_desc;
  ps_memory_desc_t updates_desc;
} ps_scatter_desc_t;

/* src [R, ...], indices [N] (PS_ARG_SRC_1), updates [N, ...] (PS_ARG_SRC_2) -> dst, a copy of src
 * in which each update in turn replaces the row at its index (ps_alg_kind_undef), or is combined
 * with it by binary add, mul, max or min. An index out of range fails the execution. */
ps_status_t ps_scatter_desc_init(ps_scatter_desc_t *scatter_desc, ps_alg_kind_t alg_kind,
                                 const ps_memory_desc_t *data_desc,
                                 const ps_memory_desc_t *indices_desc,
                                 const ps_memory_desc_t *updates_desc);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t dst_desc;
  ps_memory_desc_t scales_desc;
} ps_dynamic_quantization_desc_t;

/* f32 src -> u8 dst, f32 scales (PS_ARG_DST_1), and u8 zero points in their layout (PS_ARG_DST_2).
 * The scales broadcast to src, and each spreads its values, and 0, over all of u8. */
ps_status_t ps_dynamic_quantization_desc_init(ps_dynamic_quantization_desc_t *quantization_desc,
                                              const ps_memory_desc_t *src_desc,
                                              const ps_memory_desc_t *dst_desc,
                                              const ps_memory_desc_t *scales_desc);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t dst_desc;
} ps_random_desc_t;

/* u64 [1] state (PS_ARG_SRC) -> f32 or f64 dst: the next values of SplitMix64, as numbers in
 * [0, 1), in row-major order. An execution advances the state in place. That is atomic, so threads
 * that share a state get different values. */
ps_status_t ps_random_desc_init(ps_random_desc_t *random_desc, const ps_memory_desc_t *dst_desc);

/* ---- Classical machine learning -------------------------------------------------------------- */

/* A node of a decision tree. It tests the key of one feature: an s32 as it is, and of an f32 the
 * bits of its magnitude, negated if its sign is set, or 0x7f800001 for NaN. A walk goes on to node
 * `children` if key - low <= span in unsigned arithmetic, and otherwise to the node after that. So
 * one test covers every comparison, and an interval that wraps around takes NaN along.
 *
 * A walk ends at a node that does not send it to a later one. Such a leaf has its row of values in
 * `low`, and its first target in `feature`. An index beyond its table counts as the last that fits.
 */
typedef struct {
  uint32_t feature;
  uint32_t low;
  uint32_t span;
  uint32_t children;
} ps_tree_node_t;

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t nodes_desc;
  ps_memory_desc_t values_desc;
  ps_memory_desc_t dst_desc;
  int trees;
} ps_tree_ensemble_desc_t;

/* f32 or s32 src [N, features], s32 nodes [M, 4] (PS_ARG_SRC_1), f32 or f64 values [leaves, W]
 * (PS_ARG_SRC_2) -> dst [N, targets] in the values' type. The first `trees` nodes are the roots.
 * The leaf that a row reaches in each tree gives values to W adjacent targets, of which dst gets
 * the ps_reduction_sum, _min or _max: in f64, in the order of the trees. A target without values
 * is 0, infinity or -infinity. */
ps_status_t ps_tree_ensemble_desc_init(ps_tree_ensemble_desc_t *tree_ensemble_desc,
                                       ps_alg_kind_t alg_kind, const ps_memory_desc_t *src_desc,
                                       const ps_memory_desc_t *nodes_desc,
                                       const ps_memory_desc_t *values_desc,
                                       const ps_memory_desc_t *dst_desc, int trees);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_alg_kind_t alg_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t table_desc;
  ps_memory_desc_t dst_desc;
} ps_search_sorted_desc_t;

/* Row-major src, an ascending table [M] of its type (PS_ARG_SRC_1) -> s32 dst in the shape of src:
 * where each value is in the table. NaN is larger than any number and equals itself. Denormals are
 * not zero. */
ps_status_t ps_search_sorted_desc_init(ps_search_sorted_desc_t *search_sorted_desc,
                                       ps_alg_kind_t alg_kind, const ps_memory_desc_t *src_desc,
                                       const ps_memory_desc_t *table_desc,
                                       const ps_memory_desc_t *dst_desc);

typedef struct {
  ps_primitive_kind_t primitive_kind;
  ps_memory_desc_t src_desc;
  ps_memory_desc_t dst_desc;
} ps_pairwise_coupling_desc_t;

/* f32 src [N, K (K - 1) / 2] -> f32 dst [N, K]: the probabilities of K classes, from those that
 * class i beats class j, for the pairs (0, 1), (0, 2), ... (1, 2), ... It is the second method of
 * Wu, Lin and Weng (2004), and stops where LIBSVM does. */
ps_status_t ps_pairwise_coupling_desc_init(ps_pairwise_coupling_desc_t *coupling_desc,
                                           const ps_memory_desc_t *src_desc,
                                           const ps_memory_desc_t *dst_desc);

/* ---- Primitive descriptors ------------------------------------------------------------------- */

/* An iterator walks the implementations that accept an operation, best first. It starts on the
 * first; next() ends with iterator_ends; fetch() returns a copy for the caller to destroy. */
ps_status_t ps_primitive_desc_iterator_create(
    ps_primitive_desc_iterator_t *iterator, const_ps_op_desc_t op_desc, ps_engine_t engine,
    const_ps_primitive_desc_t hint_forward_primitive_desc);
ps_status_t ps_primitive_desc_iterator_create_v2(
    ps_primitive_desc_iterator_t *iterator, const_ps_op_desc_t op_desc,
    const_ps_primitive_attr_t attr, ps_engine_t engine,
    const_ps_primitive_desc_t hint_forward_primitive_desc);
ps_status_t ps_primitive_desc_iterator_next(ps_primitive_desc_iterator_t iterator);
ps_primitive_desc_t ps_primitive_desc_iterator_fetch(const_ps_primitive_desc_iterator_t iterator);
ps_status_t ps_primitive_desc_iterator_destroy(ps_primitive_desc_iterator_t iterator);

/* An iterator that starts on an existing descriptor. Reorder, concat and chain have no
 * operation descriptor, so this is the way to their other implementations. */
ps_status_t ps_primitive_desc_iterator_create_from(ps_primitive_desc_iterator_t *iterator,
                                                   const_ps_primitive_desc_t primitive_desc);

/* The best implementation. The attributes are copied. */
ps_status_t ps_primitive_desc_create(ps_primitive_desc_t *primitive_desc,
                                     const_ps_op_desc_t op_desc, ps_engine_t engine,
                                     const_ps_primitive_desc_t hint_forward_primitive_desc);
ps_status_t ps_primitive_desc_create_v2(ps_primitive_desc_t *primitive_desc,
                                        const_ps_op_desc_t op_desc, const_ps_primitive_attr_t attr,
                                        ps_engine_t engine,
                                        const_ps_primitive_desc_t hint_forward_primitive_desc);

/* Copies between any two layouts and types. Both are memory primitive descriptors. */
ps_status_t ps_reorder_primitive_desc_create(ps_primitive_desc_t *reorder_primitive_desc,
                                             const_ps_primitive_desc_t input,
                                             const_ps_primitive_desc_t output);

/* With attributes: output scales, post-ops, a round mode, or the quantisation of an RNN. */
ps_status_t ps_reorder_primitive_desc_create_v2(ps_primitive_desc_t *reorder_primitive_desc,
                                                const_ps_primitive_desc_t input,
                                                const_ps_primitive_desc_t output,
                                                const_ps_primitive_attr_t attr);

/* Joins n inputs along one dimension. A NULL or `any` output takes the first input's order. */
ps_status_t ps_concat_primitive_desc_create(ps_primitive_desc_t *concat_primitive_desc,
                                            const ps_memory_desc_t *output_desc, int n,
                                            int concat_dimension,
                                            const_ps_primitive_desc_t *input_pds);

/* The sum of n inputs of one shape, each times its scale. A NULL or `any` output takes the first
 * input's layout. The output may be the first input. */
ps_status_t ps_sum_primitive_desc_create(ps_primitive_desc_t *sum_primitive_desc,
                                         const ps_memory_desc_t *output_desc, int n,
                                         const float *scales, const_ps_primitive_desc_t *input_pds);

/* Makes one primitive of n convolutions and poolings, each of which reads the result of the one
 * before. It works on blocks of rows, so that those results stay in the cache. PS_ARG_SRC is the
 * first stage's and PS_ARG_DST the last one's; for the other arguments, see PS_ARG_STAGE. */
ps_status_t ps_chain_primitive_desc_create(ps_primitive_desc_t *chain_primitive_desc, int n,
                                           const_ps_primitive_desc_t *stages);

/* A copy for the caller to destroy, of a borrowed descriptor too. */
ps_status_t ps_primitive_desc_clone(ps_primitive_desc_t *primitive_desc,
                                    const_ps_primitive_desc_t existing_primitive_desc);

/* Lends the attributes, for as long as the descriptor lives. */
ps_status_t ps_primitive_desc_get_attr(const_ps_primitive_desc_t primitive_desc,
                                       const_ps_primitive_attr_t *attr);

/* Primitives made from the descriptor keep their own copy. */
ps_status_t ps_primitive_desc_destroy(ps_primitive_desc_t primitive_desc);

/* An absent tensor is not_required. The shortcuts return NULL or 0 on any failure. */
ps_status_t ps_primitive_desc_query(const_ps_primitive_desc_t primitive_desc, ps_query_t what,
                                    int index, void *result);
const ps_memory_desc_t *ps_primitive_desc_query_memory_d(const_ps_primitive_desc_t primitive_desc);
const_ps_primitive_desc_t ps_primitive_desc_query_pd(const_ps_primitive_desc_t primitive_desc,
                                                     ps_query_t what, int index);
int ps_primitive_desc_query_s32(const_ps_primitive_desc_t primitive_desc, ps_query_t what,
                                int index);

/* ---- Primitives and their execution ---------------------------------------------------------- */

/* A memory (index 0), or an output of another primitive. */
typedef struct {
  const_ps_primitive_t primitive;
  size_t output_index;
} ps_primitive_at_t;

/* Checks nothing: ps_primitive_create does. */
ps_primitive_at_t ps_primitive_at(const_ps_primitive_t primitive, size_t output_index);

/* With inputs and outputs, which it does not own, the primitive can be submitted to a stream.
 * Each must have the layout that the descriptor gives, or be the memory of such a view.
 * With NULL for both, it is a memory, or runs from an argument list only. */
ps_status_t ps_primitive_create(ps_primitive_t *primitive, const_ps_primitive_desc_t primitive_desc,
                                const ps_primitive_at_t *inputs, const_ps_primitive_t *outputs);

/* Lend the descriptor, and what was bound at creation. A memory is its own output 0. */
ps_status_t ps_primitive_get_primitive_desc(const_ps_primitive_t primitive,
                                            const_ps_primitive_desc_t *primitive_desc);
ps_status_t ps_primitive_get_input_at(const_ps_primitive_t primitive, size_t index,
                                      ps_primitive_at_t *input);
ps_status_t ps_primitive_get_output(const_ps_primitive_t primitive, size_t index,
                                    const_ps_primitive_t *output);

/* Never frees a data handle. A stream must not run the primitive, or any bound to it, afterwards.
 * */
ps_status_t ps_primitive_destroy(ps_primitive_t primitive);

typedef struct {
  int arg; /* a PS_ARG_ value */
  ps_primitive_t memory;
} ps_exec_arg_t;

/* Runs at once, after whatever the stream has queued. NULL memories and unused roles are skipped;
 * a missing or repeated role, or a memory of another layout, is invalid_arguments. Without a
 * PS_ARG_SCRATCHPAD, the call allocates what it needs. */
ps_status_t ps_primitive_execute(const_ps_primitive_t primitive, ps_stream_t stream, int nargs,
                                 const ps_exec_arg_t *args);

/* An eager stream runs primitives inside submit(), a lazy one inside wait(), which always blocks.
 * Nothing can be submitted after the first wait(). rerun() repeats everything with the current
 * data handles, and needs a wait() before and after. error_primitive may be NULL. */
ps_status_t ps_stream_create(ps_stream_t *stream, ps_stream_kind_t stream_kind);
ps_status_t ps_stream_submit(ps_stream_t stream, size_t n, ps_primitive_t primitives[],
                             ps_primitive_t *error_primitive);
ps_status_t ps_stream_wait(ps_stream_t stream, int block, ps_primitive_t *error_primitive);
ps_status_t ps_stream_rerun(ps_stream_t stream, ps_primitive_t *error_primitive);
ps_status_t ps_stream_destroy(ps_stream_t stream);

/* A plan is an immutable stream whose arguments are offsets into buffers that each run supplies,
 * so that many threads can run one plan, each on its own data. */
typedef struct {
  int64_t step;   /* index of the primitive */
  int64_t arg;    /* a PS_ARG_ value */
  int64_t buffer; /* index into the buffers of a run */
  int64_t offset; /* in bytes */
} ps_binding_t;

/* The plan keeps what it needs of the primitives, which may then be destroyed. */
ps_status_t ps_plan_create(ps_plan_t *plan, size_t nsteps, const const_ps_primitive_t *steps,
                           size_t nbindings, const ps_binding_t *bindings);

/* In bytes. Each concurrent run needs a scratchpad of its own. */
size_t ps_plan_get_scratchpad_size(const_ps_plan_t plan);

/* The bytes that a buffer must have, to hold every argument that is bound to it. */
size_t ps_plan_get_buffer_size(const_ps_plan_t plan, size_t buffer);

/* Allocates nothing. If not NULL, `seconds` receives each step's time, and `failed_step` the
 * index of a step that fails. */
ps_status_t ps_plan_run(const_ps_plan_t plan, size_t nbuffers, void *const *buffers,
                        void *scratchpad, double *seconds, size_t *failed_step);

/* A part of a run, so that a caller can give up on a long one. It begins with step `*step`, and
 * returns after the first step that ends more than `limit` seconds later. `*step` is then the next
 * step, or the one that failed; the run is complete when it is `nsteps`. */
ps_status_t ps_plan_run_slice(const_ps_plan_t plan, size_t nbuffers, void *const *buffers,
                              void *scratchpad, double *seconds, double limit, size_t *step);
ps_status_t ps_plan_destroy(ps_plan_t plan);

/* ---- BLAS ------------------------------------------------------------------------------------ */

/* C = alpha op(A) op(B) + beta C, column-major. With beta 0, C is not read. */
ps_status_t ps_sgemm(const char *transa, const char *transb, const int *M, const int *N,
                     const int *K, const float *alpha, const float *A, const int *lda,
                     const float *B, const int *ldb, const float *beta, float *C, const int *ldc);

/* C = alpha (op(A) + ao) (op(B) + bo) + beta C + co, rounded and saturated. offsetc says whether
 * co is one value (F), one for each element of a column (C), or of a row (R). If M, N or K is 0,
 * C is left alone. */
ps_status_t ps_gemm_s8u8s32(const char *transa, const char *transb, const char *offsetc,
                            const int *M, const int *N, const int *K, const float *alpha,
                            const int8_t *A, const int *lda, const int8_t *ao, const uint8_t *B,
                            const int *ldb, const int8_t *bo, const float *beta, int32_t *C,
                            const int *ldc, const int32_t *co);
ps_status_t ps_gemm_s8s8s32(const char *transa, const char *transb, const char *offsetc,
                            const int *M, const int *N, const int *K, const float *alpha,
                            const int8_t *A, const int *lda, const int8_t *ao, const int8_t *B,
                            const int *ldb, const int8_t *bo, const float *beta, int32_t *C,
                            const int *ldc, const int32_t *co);

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif

#endif
