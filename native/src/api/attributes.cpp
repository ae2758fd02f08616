#include "api/handles.h"
#include "core/arithmetic.h"

using namespace primserve;

namespace {

void append(ps_post_ops_t post_ops, const PostOp& entry) {
  if (deref(post_ops).entries.size() == PS_MAX_POST_OPS) {
    fail(ps_out_of_memory, "a list holds at most ", PS_MAX_POST_OPS, " post-ops");
  }
  post_ops->entries.push_back(entry);
}

const PostOp& entry_at(const_ps_post_ops_t post_ops, int index, ps_primitive_kind_t kind) {
  require(ps_post_ops_get_kind(post_ops, index) == kind, "post-op ", index, " is not a ",
          ps_prim_kind2str(kind));
  return post_ops->entries[index];
}

}  // namespace

ps_status_t ps_primitive_attr_create(ps_primitive_attr_t* attr) {
  return guard([&] { publish(attr, {}); });
}

ps_status_t ps_primitive_attr_clone(ps_primitive_attr_t* attr,
                                    const_ps_primitive_attr_t existing_attr) {
  return guard([&] { publish(attr, deref(existing_attr)); });
}

ps_status_t ps_primitive_attr_destroy(ps_primitive_attr_t attr) { return destroy(attr); }

ps_status_t ps_primitive_attr_get_int_output_round_mode(const_ps_primitive_attr_t attr,
                                                        ps_round_mode_t* round_mode) {
  return guard([&] { deref(round_mode) = deref(attr).round_mode; });
}

ps_status_t ps_primitive_attr_set_int_output_round_mode(ps_primitive_attr_t attr,
                                                        ps_round_mode_t round_mode) {
  return guard([&] {
    require(round_mode == ps_round_nearest || round_mode == ps_round_down, "unknown round mode");
    deref(attr).round_mode = round_mode;
  });
}

ps_status_t ps_primitive_attr_get_output_scales(const_ps_primitive_attr_t attr, int* count,
                                                int* mask, const float** scales) {
  return guard([&] {
    deref(count) = int(deref(attr).scales.size());
    deref(mask) = attr->scale_mask;
    deref(scales) = attr->scales.data();
  });
}

ps_status_t ps_primitive_attr_set_output_scales(ps_primitive_attr_t attr, int count, int mask,
                                                const float* scales) {
  return guard([&] {
    require(count > 0 && mask >= 0, "scales need a positive count and a mask that is not negative");
    deref(attr).scales = std::vector(&deref(scales), &deref(scales) + count);
    attr->scale_mask = mask;
  });
}

ps_status_t ps_primitive_attr_get_post_ops(const_ps_primitive_attr_t attr,
                                           const_ps_post_ops_t* post_ops) {
  return guard([&] { deref(post_ops) = &deref(attr).post_ops; });
}

ps_status_t ps_primitive_attr_set_post_ops(ps_primitive_attr_t attr, const_ps_post_ops_t post_ops) {
  return guard([&] { deref(attr).post_ops = deref(post_ops); });
}

ps_status_t ps_primitive_attr_set_rnn_data_qparams(ps_primitive_attr_t attr, float scale,
                                                   float shift) {
  return guard([&] {
    require(std::isfinite(scale) && scale != 0 && std::isfinite(shift),
            "cannot quantise with scale ", scale, " and shift ", shift);
    deref(attr).rnn_data_scale = scale;
    attr->rnn_data_shift = shift;
  });
}

ps_status_t ps_primitive_attr_set_rnn_weights_qparams(ps_primitive_attr_t attr, int count, int mask,
                                                      const float* weights_scales) {
  return guard([&] {
    require(count > 0 && (mask == 3 || mask == 24 || (mask == 0 && count == 1)),
            "RNN weights have one scale (mask 0), or one per gate and channel (mask 3 or 24)");
    deref(attr).rnn_weights_scales =
        std::vector(&deref(weights_scales), &deref(weights_scales) + count);
  });
}

ps_status_t ps_primitive_attr_set_live_rows(ps_primitive_attr_t attr,
                                            const ps_memory_desc_t* flags_desc) {
  return guard([&] {
    check(deref(flags_desc), "the live rows");
    require(flags_desc->data_type == ps_boolean && flags_desc->format != ps_any &&
                flags_desc->dims[flags_desc->ndims - 1] == 1,
            "live rows are booleans with a layout, and with 1 for their last dimension");
    deref(attr).live_rows = *flags_desc;
  });
}

ps_status_t ps_primitive_attr_set_quantization(ps_primitive_attr_t attr, int arg,
                                               const ps_memory_desc_t* scales_desc,
                                               const ps_memory_desc_t* zero_points_desc) {
  return guard([&] {
    const Quantization given{arg, optional(scales_desc), optional(zero_points_desc)};
    require(arg == PS_ARG_SRC || arg == PS_ARG_SRC_1 || arg == PS_ARG_WEIGHTS || arg == PS_ARG_DST,
            "argument ", arg, " cannot be quantised");
    for (const Desc* desc : {&given.scales, &given.zero_points}) {
      if (present(*desc)) check(*desc, "a quantisation parameter");
      require(desc->format != ps_any, "scales and zero points need a layout");
    }
    require(all_f32({&given.scales}), "expected f32 scales, got ", given.scales);
    if (arg == PS_ARG_WEIGHTS && present(given.zero_points))
      fail(ps_unimplemented, "weights take no zero points");
    std::erase_if(deref(attr).quantization,
                  [&](const Quantization& each) { return each.role == arg; });
    attr->quantization.push_back(given);
  });
}

ps_status_t ps_post_ops_create(ps_post_ops_t* post_ops) {
  return guard([&] { publish(post_ops, {}); });
}

ps_status_t ps_post_ops_destroy(ps_post_ops_t post_ops) { return destroy(post_ops); }

int ps_post_ops_len(const_ps_post_ops_t post_ops) {
  return post_ops ? int(post_ops->entries.size()) : 0;
}

ps_primitive_kind_t ps_post_ops_get_kind(const_ps_post_ops_t post_ops, int index) {
  const bool exists = index >= 0 && index < ps_post_ops_len(post_ops);
  return exists ? post_ops->entries[index].kind : ps_undefined_primitive;
}

ps_status_t ps_post_ops_append_sum(ps_post_ops_t post_ops, float scale) {
  return guard([&] { append(post_ops, {ps_sum, scale}); });
}

ps_status_t ps_post_ops_get_params_sum(const_ps_post_ops_t post_ops, int index, float* scale) {
  return guard([&] { deref(scale) = entry_at(post_ops, index, ps_sum).scale; });
}

ps_status_t ps_post_ops_append_eltwise(ps_post_ops_t post_ops, float scale, ps_alg_kind_t alg,
                                       float alpha, float beta) {
  return guard([&] {
    check_algorithm(ps_eltwise, alg);
    append(post_ops, {ps_eltwise, scale, alg, alpha, beta});
  });
}

ps_status_t ps_post_ops_get_params_eltwise(const_ps_post_ops_t post_ops, int index, float* scale,
                                           ps_alg_kind_t* alg, float* alpha, float* beta) {
  return guard([&] {
    const PostOp& entry = entry_at(post_ops, index, ps_eltwise);
    deref(scale) = entry.scale;
    deref(alg) = entry.alg;
    deref(alpha) = entry.alpha;
    deref(beta) = entry.beta;
  });
}

ps_status_t ps_post_ops_append_binary(ps_post_ops_t post_ops, ps_alg_kind_t alg,
                                      const ps_memory_desc_t* src_desc) {
  return guard([&] {
    check_algorithm(ps_binary, alg);
    check(deref(src_desc), "a post-op's source");
    require(has_vector_form(alg), ps_alg_kind2str(alg), " cannot be a post-op");
    require(src_desc->format != ps_any, "a post-op's source needs a layout, not `any`");
    append(post_ops, {.kind = ps_binary, .alg = alg, .src = *src_desc});
  });
}

ps_status_t ps_post_ops_get_params_binary(const_ps_post_ops_t post_ops, int index,
                                          ps_alg_kind_t* alg, const ps_memory_desc_t** src_desc) {
  return guard([&] {
    const PostOp& entry = entry_at(post_ops, index, ps_binary);
    deref(alg) = entry.alg;
    deref(src_desc) = &entry.src;
  });
}
