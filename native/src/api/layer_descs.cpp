// Descriptors of the layers without weights that have a forward and a backward pass.
#include <climits>

#include "primitives/layer.h"
#include "tensor/window.h"

using namespace primserve;

namespace {

void init_batch_norm(ps_batch_normalization_desc_t* destination, ps_prop_kind_t prop_kind,
                     const Desc& data, const Desc& diff, float epsilon, unsigned flags) {
  const int64_t channels = data.dims[1];
  const Desc statistics = named_desc({channels}, ps_f32, ps_x),
             weights = named_desc({2, channels}, ps_f32, ps_nc);
  init_op(destination,
          {ps_batch_normalization, prop_kind, data, diff, weights,
           prop_kind == ps_backward ? weights : Desc{}, statistics, statistics, epsilon, flags});
}

void init_layer_norm(ps_layer_normalization_desc_t* destination, ps_prop_kind_t prop_kind,
                     const Desc& data, const Desc& diff, const Desc* statistics, float epsilon,
                     unsigned flags) {
  check(data, "src");
  Shape rows = shape(data);
  if (rows.size() > 1) rows.pop_back();
  init_op(destination, {ps_layer_normalization, prop_kind, data, diff,
                        statistics ? *statistics : row_major_desc(rows), epsilon, flags});
}

// Without dst, the factors give its sizes.
void init_resampling(ps_resampling_desc_t* destination, ps_prop_kind_t prop_kind, ps_alg_kind_t alg,
                     const float* factors, const Desc& src, const Desc* dst) {
  check(src, "src");
  require(dst || factors, "resampling needs dst or factors");
  ps_resampling_desc_t op = {ps_resampling, prop_kind, alg, src, {}, optional(dst), {}, {}};
  Shape sizes = shape(src);
  for (int i = 0; i + 2 < src.ndims; ++i) {
    const float input = float(src.dims[2 + i]);
    op.factors[i] = dst ? float(dst->dims[2 + i]) / std::max(input, 1.f) : factors[i];
    if (dst) continue;
    require(factors[i] >= 0 && input * factors[i] < float(INT_MAX), "the factor ", factors[i],
            " is out of range");
    sizes[2 + i] = int64_t(input * factors[i]);
  }
  if (!dst) op.dst_desc = named_desc(sizes, src.data_type, ps_any);
  if (goes_backward(prop_kind)) {
    std::swap(op.src_desc, op.diff_src_desc);
    std::swap(op.dst_desc, op.diff_dst_desc);
  }
  init_op(destination, op);
}

void init_pooling(ps_pooling_desc_t* destination, ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
                  const Desc* src, const Desc* dst, const int* strides, const int* kernel,
                  const int* dilates, const int* padding_l, const int* padding_r,
                  ps_padding_kind_t padding_kind) {
  ps_pooling_desc_t op = {};
  op.primitive_kind = ps_pooling;
  op.prop_kind = prop_kind;
  op.alg_kind = alg_kind;
  op.src_desc = deref(src);
  op.padding_kind = padding_kind;
  op.accum_data_type = src->data_type == ps_f32 ? ps_f32 : ps_s32;
  set_window(op, strides, dilates, padding_l, padding_r);
  std::copy_n(&deref(kernel), src->ndims - 2, op.kernel);
  if (goes_backward(prop_kind)) std::swap(op.src_desc, op.diff_src_desc);
  (goes_backward(prop_kind) ? op.diff_dst_desc : op.dst_desc) = deref(dst);
  init_op(destination, op);
}

}  // namespace

ps_status_t ps_eltwise_forward_desc_init(ps_eltwise_desc_t* eltwise_desc, ps_prop_kind_t prop_kind,
                                         ps_alg_kind_t alg_kind, const Desc* data_desc, float alpha,
                                         float beta) {
  return guard([&] {
    check_forward(prop_kind);
    init_op(eltwise_desc, {ps_eltwise, prop_kind, alg_kind, deref(data_desc), {}, alpha, beta});
  });
}

ps_status_t ps_eltwise_backward_desc_init(ps_eltwise_desc_t* eltwise_desc, ps_alg_kind_t alg_kind,
                                          const Desc* diff_data_desc, const Desc* data_desc,
                                          float alpha, float beta) {
  return guard([&] {
    init_op(eltwise_desc, {ps_eltwise, ps_backward_data, alg_kind, deref(data_desc),
                           deref(diff_data_desc), alpha, beta});
  });
}

ps_status_t ps_prelu_forward_desc_init(ps_prelu_desc_t* prelu_desc, ps_prop_kind_t prop_kind,
                                       const Desc* data_desc, const Desc* weights_desc) {
  return guard([&] {
    check_forward(prop_kind);
    init_op(prelu_desc, {ps_prelu, prop_kind, deref(data_desc), deref(weights_desc), {}, {}});
  });
}

ps_status_t ps_prelu_backward_desc_init(ps_prelu_desc_t* prelu_desc, const Desc* data_desc,
                                        const Desc* weights_desc, const Desc* diff_data_desc,
                                        const Desc* diff_weights_desc) {
  return guard([&] {
    init_op(prelu_desc, {ps_prelu, ps_backward, deref(data_desc), deref(weights_desc),
                         deref(diff_data_desc), deref(diff_weights_desc)});
  });
}

ps_status_t ps_softmax_forward_desc_init(ps_softmax_desc_t* softmax_desc, ps_prop_kind_t prop_kind,
                                         const Desc* data_desc, int softmax_axis) {
  return ps_softmax_forward_desc_init_v2(softmax_desc, prop_kind, ps_softmax_accurate, data_desc,
                                         softmax_axis);
}

ps_status_t ps_softmax_forward_desc_init_v2(ps_softmax_desc_t* softmax_desc,
                                            ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
                                            const Desc* data_desc, int softmax_axis) {
  return guard([&] {
    check_forward(prop_kind);
    init_op(softmax_desc, {ps_softmax, prop_kind, deref(data_desc), {}, softmax_axis, alg_kind});
  });
}

ps_status_t ps_softmax_backward_desc_init(ps_softmax_desc_t* softmax_desc, const Desc* diff_desc,
                                          const Desc* data_desc, int softmax_axis) {
  return ps_softmax_backward_desc_init_v2(softmax_desc, ps_softmax_accurate, diff_desc, data_desc,
                                          softmax_axis);
}

ps_status_t ps_softmax_backward_desc_init_v2(ps_softmax_desc_t* softmax_desc,
                                             ps_alg_kind_t alg_kind, const Desc* diff_desc,
                                             const Desc* data_desc, int softmax_axis) {
  return guard([&] {
    init_op(softmax_desc, {ps_softmax, ps_backward_data, deref(data_desc), deref(diff_desc),
                           softmax_axis, alg_kind});
  });
}

ps_status_t ps_lrn_forward_desc_init(ps_lrn_desc_t* lrn_desc, ps_prop_kind_t prop_kind,
                                     ps_alg_kind_t alg_kind, const Desc* data_desc, int local_size,
                                     float alpha, float beta, float k) {
  return guard([&] {
    check_forward(prop_kind);
    init_op(lrn_desc,
            {ps_lrn, prop_kind, alg_kind, deref(data_desc), {}, local_size, alpha, beta, k});
  });
}

ps_status_t ps_lrn_backward_desc_init(ps_lrn_desc_t* lrn_desc, ps_alg_kind_t alg_kind,
                                      const Desc* diff_data_desc, const Desc* data_desc,
                                      int local_size, float alpha, float beta, float k) {
  return guard([&] {
    init_op(lrn_desc, {ps_lrn, ps_backward_data, alg_kind, deref(data_desc), deref(diff_data_desc),
                       local_size, alpha, beta, k});
  });
}

ps_status_t ps_batch_normalization_forward_desc_init(ps_batch_normalization_desc_t* bnrm_desc,
                                                     ps_prop_kind_t prop_kind,
                                                     const Desc* data_desc, float epsilon,
                                                     unsigned flags) {
  return guard([&] {
    check_forward(prop_kind);
    init_batch_norm(bnrm_desc, prop_kind, deref(data_desc), {}, epsilon, flags);
  });
}

ps_status_t ps_batch_normalization_backward_desc_init(ps_batch_normalization_desc_t* bnrm_desc,
                                                      ps_prop_kind_t prop_kind,
                                                      const Desc* diff_data_desc,
                                                      const Desc* data_desc, float epsilon,
                                                      unsigned flags) {
  return guard([&] {
    check_backward(prop_kind);
    init_batch_norm(bnrm_desc, prop_kind, deref(data_desc), deref(diff_data_desc), epsilon, flags);
  });
}

ps_status_t ps_layer_normalization_forward_desc_init(ps_layer_normalization_desc_t* lnrm_desc,
                                                     ps_prop_kind_t prop_kind,
                                                     const Desc* data_desc, const Desc* stat_desc,
                                                     float epsilon, unsigned flags) {
  return guard([&] {
    check_forward(prop_kind);
    init_layer_norm(lnrm_desc, prop_kind, deref(data_desc), {}, stat_desc, epsilon, flags);
  });
}

ps_status_t ps_layer_normalization_backward_desc_init(ps_layer_normalization_desc_t* lnrm_desc,
                                                      ps_prop_kind_t prop_kind,
                                                      const Desc* diff_data_desc,
                                                      const Desc* data_desc, const Desc* stat_desc,
                                                      float epsilon, unsigned flags) {
  return guard([&] {
    check_backward(prop_kind);
    init_layer_norm(lnrm_desc, prop_kind, deref(data_desc), deref(diff_data_desc), stat_desc,
                    epsilon, flags);
  });
}

ps_status_t ps_resampling_forward_desc_init(ps_resampling_desc_t* resampling_desc,
                                            ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
                                            const float* factors, const Desc* src_desc,
                                            const Desc* dst_desc) {
  return guard([&] {
    check_forward(prop_kind);
    init_resampling(resampling_desc, prop_kind, alg_kind, factors, deref(src_desc), dst_desc);
  });
}

ps_status_t ps_resampling_backward_desc_init(ps_resampling_desc_t* resampling_desc,
                                             ps_alg_kind_t alg_kind, const float* factors,
                                             const Desc* diff_src_desc, const Desc* diff_dst_desc) {
  return guard([&] {
    init_resampling(resampling_desc, ps_backward_data, alg_kind, factors, deref(diff_src_desc),
                    &deref(diff_dst_desc));
  });
}

ps_status_t ps_pooling_forward_desc_init(ps_pooling_desc_t* pool_desc, ps_prop_kind_t prop_kind,
                                         ps_alg_kind_t alg_kind, const Desc* src_desc,
                                         const Desc* dst_desc, const int* strides,
                                         const int* kernel, const int* padding_l,
                                         const int* padding_r, ps_padding_kind_t padding_kind) {
  return ps_dilated_pooling_forward_desc_init(pool_desc, prop_kind, alg_kind, src_desc, dst_desc,
                                              strides, kernel, nullptr, padding_l, padding_r,
                                              padding_kind);
}

ps_status_t ps_dilated_pooling_forward_desc_init(ps_pooling_desc_t* pool_desc,
                                                 ps_prop_kind_t prop_kind, ps_alg_kind_t alg_kind,
                                                 const Desc* src_desc, const Desc* dst_desc,
                                                 const int* strides, const int* kernel,
                                                 const int* dilates, const int* padding_l,
                                                 const int* padding_r,
                                                 ps_padding_kind_t padding_kind) {
  return guard([&] {
    check_forward(prop_kind);
    init_pooling(pool_desc, prop_kind, alg_kind, src_desc, dst_desc, strides, kernel, dilates,
                 padding_l, padding_r, padding_kind);
  });
}

ps_status_t ps_pooling_backward_desc_init(ps_pooling_desc_t* pool_desc, ps_alg_kind_t alg_kind,
                                          const Desc* diff_src_desc, const Desc* diff_dst_desc,
                                          const int* strides, const int* kernel,
                                          const int* padding_l, const int* padding_r,
                                          ps_padding_kind_t padding_kind) {
  return ps_dilated_pooling_backward_desc_init(pool_desc, alg_kind, diff_src_desc, diff_dst_desc,
                                               strides, kernel, nullptr, padding_l, padding_r,
                                               padding_kind);
}

ps_status_t ps_dilated_pooling_backward_desc_init(ps_pooling_desc_t* pool_desc,
                                                  ps_alg_kind_t alg_kind, const Desc* diff_src_desc,
                                                  const Desc* diff_dst_desc, const int* strides,
                                                  const int* kernel, const int* dilates,
                                                  const int* padding_l, const int* padding_r,
                                                  ps_padding_kind_t padding_kind) {
  return guard([&] {
    init_pooling(pool_desc, ps_backward_data, alg_kind, diff_src_desc, diff_dst_desc, strides,
                 kernel, dilates, padding_l, padding_r, padding_kind);
  });
}

ps_status_t ps_shuffle_forward_desc_init(ps_shuffle_desc_t* shuffle_desc, ps_prop_kind_t prop_kind,
                                         const Desc* data_desc, int axis, int group_size) {
  return guard([&] {
    check_forward(prop_kind);
    init_op(shuffle_desc, {ps_shuffle, prop_kind, deref(data_desc), axis, group_size});
  });
}

ps_status_t ps_shuffle_backward_desc_init(ps_shuffle_desc_t* shuffle_desc,
                                          const Desc* diff_data_desc, int axis, int group_size) {
  return guard([&] {
    init_op(shuffle_desc, {ps_shuffle, ps_backward_data, deref(diff_data_desc), axis, group_size});
  });
}
