// Descriptors of the operations that only run forward.
#include "primitives/selection.h"

using namespace primserve;

ps_status_t ps_binary_desc_init(ps_binary_desc_t* binary_desc, ps_alg_kind_t alg_kind,
                                const Desc* src0_desc, const Desc* src1_desc,
                                const Desc* dst_desc) {
  return guard([&] {
    init_op(binary_desc,
            {ps_binary, alg_kind, {deref(src0_desc), deref(src1_desc), {}}, deref(dst_desc)});
  });
}

ps_status_t ps_select_desc_init(ps_binary_desc_t* binary_desc, const Desc* src0_desc,
                                const Desc* src1_desc, const Desc* condition_desc,
                                const Desc* dst_desc) {
  return guard([&] {
    init_op(binary_desc, {ps_binary,
                          ps_binary_select,
                          {deref(src0_desc), deref(src1_desc), deref(condition_desc)},
                          deref(dst_desc)});
  });
}

ps_status_t ps_reduction_desc_init(ps_reduction_desc_t* reduction_desc, ps_alg_kind_t alg_kind,
                                   const Desc* src_desc, const Desc* dst_desc, float p, float eps) {
  return guard([&] {
    init_op(reduction_desc, {ps_reduction, alg_kind, deref(src_desc), deref(dst_desc), p, eps});
  });
}

ps_status_t ps_prefix_sum_desc_init(ps_prefix_sum_desc_t* prefix_sum_desc, const Desc* data_desc,
                                    int axis) {
  return guard([&] { init_op(prefix_sum_desc, {ps_prefix_sum, deref(data_desc), axis}); });
}

ps_status_t ps_prefix_product_desc_init(ps_prefix_sum_desc_t* prefix_product_desc,
                                        const Desc* data_desc, int axis) {
  return guard([&] { init_op(prefix_product_desc, {ps_prefix_product, deref(data_desc), axis}); });
}

ps_status_t ps_nonzero_desc_init(ps_nonzero_desc_t* nonzero_desc, const Desc* src_desc,
                                 const Desc* dst_desc, const Desc* count_desc) {
  return guard([&] {
    init_op(nonzero_desc, {ps_nonzero, deref(src_desc), deref(dst_desc), deref(count_desc)});
  });
}

ps_status_t ps_non_max_suppression_desc_init(ps_non_max_suppression_desc_t* suppression_desc,
                                             const Desc* boxes_desc, const Desc* scores_desc,
                                             const Desc* thresholds_desc, const Desc* dst_desc,
                                             int centered) {
  return guard([&] {
    init_op(suppression_desc, {ps_non_max_suppression, deref(boxes_desc), deref(scores_desc),
                               deref(thresholds_desc), deref(dst_desc), centered});
  });
}

ps_status_t ps_fft_desc_init(ps_fft_desc_t* fft_desc, const Desc* data_desc, int inverse) {
  return guard([&] { init_op(fft_desc, {ps_fft, deref(data_desc), inverse}); });
}

ps_status_t ps_grid_sample_desc_init(ps_grid_sample_desc_t* grid_sample_desc,
                                     ps_alg_kind_t alg_kind, const Desc* src_desc,
                                     const Desc* grid_desc, const Desc* dst_desc,
                                     ps_padding_kind_t padding_kind, int align_corners) {
  return guard([&] {
    init_op(grid_sample_desc, {ps_grid_sample, alg_kind, deref(src_desc), deref(grid_desc),
                               deref(dst_desc), padding_kind, align_corners});
  });
}

ps_status_t ps_roi_pooling_desc_init(ps_roi_pooling_desc_t* roi_pooling_desc,
                                     ps_alg_kind_t alg_kind, const Desc* src_desc,
                                     const Desc* rois_desc, const Desc* indices_desc,
                                     const Desc* dst_desc, float spatial_scale, int sampling_ratio,
                                     int half_pixel) {
  return guard([&] {
    init_op(roi_pooling_desc,
            {ps_roi_pooling, alg_kind, deref(src_desc), deref(rois_desc), deref(indices_desc),
             deref(dst_desc), spatial_scale, sampling_ratio, half_pixel});
  });
}

ps_status_t ps_top_k_desc_init(ps_top_k_desc_t* top_k_desc, ps_alg_kind_t alg_kind,
                               const Desc* src_desc, const Desc* dst_desc, const Desc* indices_desc,
                               int axis) {
  return guard([&] {
    init_op(top_k_desc,
            {ps_top_k, alg_kind, deref(src_desc), deref(dst_desc), deref(indices_desc), axis});
  });
}

ps_status_t ps_gather_desc_init(ps_gather_desc_t* gather_desc, const Desc* src_desc,
                                const Desc* indices_desc, const Desc* dst_desc, int axis) {
  return guard([&] {
    init_op(gather_desc, {ps_gather, deref(src_desc), deref(indices_desc), deref(dst_desc), axis});
  });
}

ps_status_t ps_scatter_desc_init(ps_scatter_desc_t* scatter_desc, ps_alg_kind_t alg_kind,
                                 const Desc* data_desc, const Desc* indices_desc,
                                 const Desc* updates_desc) {
  return guard([&] {
    init_op(scatter_desc,
            {ps_scatter, alg_kind, deref(data_desc), deref(indices_desc), deref(updates_desc)});
  });
}

ps_status_t ps_dynamic_quantization_desc_init(ps_dynamic_quantization_desc_t* quantization_desc,
                                              const Desc* src_desc, const Desc* dst_desc,
                                              const Desc* scales_desc) {
  return guard([&] {
    init_op(quantization_desc,
            {ps_dynamic_quantization, deref(src_desc), deref(dst_desc), deref(scales_desc)});
  });
}

ps_status_t ps_random_desc_init(ps_random_desc_t* random_desc, const Desc* dst_desc) {
  return guard([&] { init_op(random_desc, {ps_random, deref(dst_desc)}); });
}

ps_status_t ps_attention_desc_init(ps_attention_desc_t* attention_desc, ps_alg_kind_t softmax_kind,
                                   const Desc* queries_desc, const Desc* keys_desc,
                                   const Desc* values_desc, const Desc* mask_desc,
                                   const Desc* live_keys_desc, const Desc* dst_desc, float scale) {
  return guard([&] {
    init_op(attention_desc, {ps_attention,
                             softmax_kind,
                             deref(queries_desc),
                             deref(keys_desc),
                             deref(values_desc),
                             optional(mask_desc),
                             optional(live_keys_desc),
                             deref(dst_desc),
                             scale,
                             NAN,
                             -1,
                             -1,
                             {},
                             {},
                             {},
                             {},
                             {}});
  });
}

ps_status_t ps_rotary_embedding_desc_init(ps_rotary_embedding_desc_t* rotary_desc,
                                          const Desc* src_desc, const Desc* angles_desc,
                                          const Desc* dst_desc, int interleaved) {
  return guard([&] {
    init_op(rotary_desc, {ps_rotary_embedding, deref(src_desc), deref(angles_desc), deref(dst_desc),
                          interleaved});
  });
}
