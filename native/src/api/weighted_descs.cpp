// Descriptors of convolution, deconvolution, inner product and matmul.
#include "primitives/weighted.h"
#include "tensor/window.h"

using namespace primserve;

namespace {

using Op = ps_convolution_desc_t;

struct Geometry {
  const int *strides, *dilates, *padding_l, *padding_r;
  ps_padding_kind_t padding_kind;
};

struct Pass {
  ps_prop_kind_t prop_kind;
  bool must_be_forward = false;
};

ps_status_t init(Op* desc, ps_primitive_kind_t kind, Pass pass, ps_alg_kind_t alg, const Desc* src,
                 const Desc* weights, const Desc* bias, const Desc* dst, Geometry g) {
  return guard([&] {
    if (pass.must_be_forward) check_forward(pass.prop_kind);
    Op op = {};
    op.primitive_kind = kind;
    op.prop_kind = pass.prop_kind;
    op.alg_kind = alg;
    op.padding_kind = g.padding_kind;
    // The window takes its rank from src_desc, which backward data leaves empty.
    op.src_desc = deref(src);
    set_window(op, g.strides, g.dilates, g.padding_l, g.padding_r);
    op.src_desc = {};
    init_op(desc, weighted_op(op, src, weights, bias, dst));
  });
}

void init_inner_product(ps_inner_product_desc_t* desc, ps_prop_kind_t prop_kind, const Desc* src,
                        const Desc* weights, const Desc* bias, const Desc* dst) {
  ps_inner_product_desc_t op = {};
  op.primitive_kind = ps_inner_product;
  op.prop_kind = prop_kind;
  init_op(desc, weighted_op(op, src, weights, bias, dst));
}

}  // namespace

ps_status_t ps_convolution_forward_desc_init(Op* desc, ps_prop_kind_t prop_kind, ps_alg_kind_t alg,
                                             const Desc* src, const Desc* weights, const Desc* bias,
                                             const Desc* dst, const int* strides, const int* left,
                                             const int* right, ps_padding_kind_t padding) {
  return init(desc, ps_convolution, {prop_kind, true}, alg, src, weights, bias, dst,
              {strides, nullptr, left, right, padding});
}

ps_status_t ps_dilated_convolution_forward_desc_init(Op* desc, ps_prop_kind_t prop_kind,
                                                     ps_alg_kind_t alg, const Desc* src,
                                                     const Desc* weights, const Desc* bias,
                                                     const Desc* dst, const int* strides,
                                                     const int* dilates, const int* left,
                                                     const int* right, ps_padding_kind_t padding) {
  return init(desc, ps_convolution, {prop_kind, true}, alg, src, weights, bias, dst,
              {strides, dilates, left, right, padding});
}

ps_status_t ps_convolution_backward_data_desc_init(Op* desc, ps_alg_kind_t alg,
                                                   const Desc* diff_src, const Desc* weights,
                                                   const Desc* diff_dst, const int* strides,
                                                   const int* left, const int* right,
                                                   ps_padding_kind_t padding) {
  return init(desc, ps_convolution, {ps_backward_data}, alg, diff_src, weights, nullptr, diff_dst,
              {strides, nullptr, left, right, padding});
}

ps_status_t ps_dilated_convolution_backward_data_desc_init(
    Op* desc, ps_alg_kind_t alg, const Desc* diff_src, const Desc* weights, const Desc* diff_dst,
    const int* strides, const int* dilates, const int* left, const int* right,
    ps_padding_kind_t padding) {
  return init(desc, ps_convolution, {ps_backward_data}, alg, diff_src, weights, nullptr, diff_dst,
              {strides, dilates, left, right, padding});
}

ps_status_t ps_convolution_backward_weights_desc_init(Op* desc, ps_alg_kind_t alg, const Desc* src,
                                                      const Desc* diff_weights,
                                                      const Desc* diff_bias, const Desc* diff_dst,
                                                      const int* strides, const int* left,
                                                      const int* right, ps_padding_kind_t padding) {
  return init(desc, ps_convolution, {ps_backward_weights}, alg, src, diff_weights, diff_bias,
              diff_dst, {strides, nullptr, left, right, padding});
}

ps_status_t ps_dilated_convolution_backward_weights_desc_init(
    Op* desc, ps_alg_kind_t alg, const Desc* src, const Desc* diff_weights, const Desc* diff_bias,
    const Desc* diff_dst, const int* strides, const int* dilates, const int* left, const int* right,
    ps_padding_kind_t padding) {
  return init(desc, ps_convolution, {ps_backward_weights}, alg, src, diff_weights, diff_bias,
              diff_dst, {strides, dilates, left, right, padding});
}

ps_status_t ps_deconvolution_forward_desc_init(Op* desc, ps_prop_kind_t prop_kind,
                                               ps_alg_kind_t alg, const Desc* src,
                                               const Desc* weights, const Desc* bias,
                                               const Desc* dst, const int* strides, const int* left,
                                               const int* right, ps_padding_kind_t padding) {
  return init(desc, ps_deconvolution, {prop_kind, true}, alg, src, weights, bias, dst,
              {strides, nullptr, left, right, padding});
}

ps_status_t ps_dilated_deconvolution_forward_desc_init(
    Op* desc, ps_prop_kind_t prop_kind, ps_alg_kind_t alg, const Desc* src, const Desc* weights,
    const Desc* bias, const Desc* dst, const int* strides, const int* dilates, const int* left,
    const int* right, ps_padding_kind_t padding) {
  return init(desc, ps_deconvolution, {prop_kind, true}, alg, src, weights, bias, dst,
              {strides, dilates, left, right, padding});
}

ps_status_t ps_deconvolution_backward_data_desc_init(Op* desc, ps_alg_kind_t alg,
                                                     const Desc* diff_src, const Desc* weights,
                                                     const Desc* diff_dst, const int* strides,
                                                     const int* left, const int* right,
                                                     ps_padding_kind_t padding) {
  return init(desc, ps_deconvolution, {ps_backward_data}, alg, diff_src, weights, nullptr, diff_dst,
              {strides, nullptr, left, right, padding});
}

ps_status_t ps_dilated_deconvolution_backward_data_desc_init(
    Op* desc, ps_alg_kind_t alg, const Desc* diff_src, const Desc* weights, const Desc* diff_dst,
    const int* strides, const int* dilates, const int* left, const int* right,
    ps_padding_kind_t padding) {
  return init(desc, ps_deconvolution, {ps_backward_data}, alg, diff_src, weights, nullptr, diff_dst,
              {strides, dilates, left, right, padding});
}

ps_status_t ps_deconvolution_backward_weights_desc_init(Op* desc, ps_alg_kind_t alg,
                                                        const Desc* src, const Desc* diff_weights,
                                                        const Desc* diff_bias, const Desc* diff_dst,
                                                        const int* strides, const int* left,
                                                        const int* right,
                                                        ps_padding_kind_t padding) {
  return init(desc, ps_deconvolution, {ps_backward_weights}, alg, src, diff_weights, diff_bias,
              diff_dst, {strides, nullptr, left, right, padding});
}

ps_status_t ps_dilated_deconvolution_backward_weights_desc_init(
    Op* desc, ps_alg_kind_t alg, const Desc* src, const Desc* diff_weights, const Desc* diff_bias,
    const Desc* diff_dst, const int* strides, const int* dilates, const int* left, const int* right,
    ps_padding_kind_t padding) {
  return init(desc, ps_deconvolution, {ps_backward_weights}, alg, src, diff_weights, diff_bias,
              diff_dst, {strides, dilates, left, right, padding});
}

ps_status_t ps_inner_product_forward_desc_init(ps_inner_product_desc_t* desc,
                                               ps_prop_kind_t prop_kind, const Desc* src,
                                               const Desc* weights, const Desc* bias,
                                               const Desc* dst) {
  return guard([&] {
    check_forward(prop_kind);
    init_inner_product(desc, prop_kind, src, weights, bias, dst);
  });
}

ps_status_t ps_inner_product_backward_data_desc_init(ps_inner_product_desc_t* desc,
                                                     const Desc* diff_src, const Desc* weights,
                                                     const Desc* diff_dst) {
  return guard(
      [&] { init_inner_product(desc, ps_backward_data, diff_src, weights, nullptr, diff_dst); });
}

ps_status_t ps_inner_product_backward_weights_desc_init(ps_inner_product_desc_t* desc,
                                                        const Desc* src, const Desc* diff_weights,
                                                        const Desc* diff_bias,
                                                        const Desc* diff_dst) {
  return guard([&] {
    init_inner_product(desc, ps_backward_weights, src, diff_weights, diff_bias, diff_dst);
  });
}

ps_status_t ps_matmul_desc_init(ps_matmul_desc_t* matmul_desc, const Desc* src_desc,
                                const Desc* weights_desc, const Desc* bias_desc,
                                const Desc* dst_desc) {
  return guard([&] {
    ps_matmul_desc_t op = {};
    op.primitive_kind = ps_matmul;
    init_op(matmul_desc, weighted_op(op, src_desc, weights_desc, bias_desc, dst_desc));
  });
}

ps_status_t ps_block_matmul_desc_init(ps_block_matmul_desc_t* matmul_desc, const Desc* src_desc,
                                      const Desc* weights_desc, const Desc* bias_desc,
                                      const Desc* dst_desc, const ps_weight_blocks_t* blocks) {
  return guard([&] {
    ps_block_matmul_desc_t op = {};
    op.primitive_kind = ps_block_matmul;
    op.blocks = deref(blocks);
    init_op(matmul_desc, weighted_op(op, src_desc, weights_desc, bias_desc, dst_desc));
  });
}

ps_status_t ps_ggml_matmul_desc_init(ps_block_matmul_desc_t* matmul_desc, const Desc* src_desc,
                                     const Desc* weights_desc, const Desc* bias_desc,
                                     const Desc* dst_desc, ps_ggml_type_t ggml_type, int gated) {
  return guard([&] {
    require(ggml_type != ps_ggml_none, "expected a type of GGUF");
    ps_block_matmul_desc_t op = {};
    op.primitive_kind = ps_block_matmul;
    op.ggml_type = ggml_type;
    op.gated = gated;
    init_op(matmul_desc, weighted_op(op, src_desc, weights_desc, bias_desc, dst_desc));
  });
}

ps_status_t ps_embedding_desc_init(ps_embedding_desc_t* embedding_desc, const Desc* indices_desc,
                                   const Desc* weights_desc, const Desc* dst_desc,
                                   ps_ggml_type_t ggml_type) {
  return guard([&] {
    init_op(embedding_desc,
            {ps_embedding, deref(indices_desc), deref(weights_desc), deref(dst_desc), ggml_type});
  });
}
