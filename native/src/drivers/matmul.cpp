#include "drivers/matmul.h"

#include <utility>

#include "drivers/copy.h"
#include "drivers/epilogue.h"
#include "drivers/gemm.h"

namespace primserve {
namespace {

// An argument in the layout that the tile needs.
class Staged {
 public:
  Staged(int role, const Desc& given) : role_(role), desc_(given) {}

  void copy_to(const Desc& wanted, Request& request, const Kernels& kernels) {
    copy_.emplace(kernels, desc_, wanted);
    desc_ = wanted;
    scratch_ = request.reserve_scratch<std::byte>(byte_size(wanted));
  }

  const float* fetch(const Args& args, int threads) const {
    if (!copy_) return args.get(role_);
    copy_->run(threads, args.get(role_), args.scratch(scratch_));
    return args.scratch(scratch_);
  }

  const Desc& desc() const { return desc_; }

 private:
  int role_;
  Desc desc_;
  std::optional<Copy> copy_;
  int64_t scratch_ = 0;
};

struct Product {
  const Kernels* kernels;
  int threads;
  GemmShape shape;
  Staged src;
  Staged weights;
  int64_t src_stride;
  Nest batches;  // over the batch's number, src and weights
  EpiloguePlan epilogue;
  LiveRows live = {};

  void operator()(const Args& args) const;
};

class Matrices final : public GemmOperands {
 public:
  Matrices(const Product& product, const Args& args)
      : product_(product),
        src_(product.src.fetch(args, product.threads)),
        weights_(product.weights.fetch(args, product.threads)),
        dst_(args.get(PS_ARG_DST)),
        epilogue_(product.epilogue.bind(args)) {}

  const float* panels(int64_t batch) const override {
    return advanced(weights_, product_.batches.at(batch)[2], size_of(product_.shape.weights));
  }

  Output output(int64_t batch) const override {
    const int64_t row = batch * product_.shape.rows, stride = product_.epilogue.dst_stride();
    return {dst_ + row * stride, stride, &epilogue_, row, 0};
  }

  void locate(int64_t batch, Range rows, Range, int, const float** pointers) const override {
    const float* matrix = src_ + product_.batches.at(batch)[1];
    for (int64_t row = rows.begin; row < rows.end; ++row)
      *pointers++ = matrix + row * product_.src_stride;
  }

 private:
  const Product& product_;
  const float* src_;
  const float* weights_;
  float* dst_;
  Epilogue epilogue_;
};

void Product::operator()(const Args& args) const {
  GemmShape wanted = shape;
  wanted.strips = live.strips(args, kernels->tile_rows);
  gemm(*kernels, threads, wanted, Matrices(*this, args));
}

Desc leading_axes(Desc desc) {
  desc.ndims -= 2;
  return desc;
}

}  // namespace

BatchOfProducts::BatchOfProducts(Request& request, const Desc& src, const Desc& weights,
                                 const Desc& dst)
    : count(element_count(dst, 0, dst.ndims - 2)),
      rows(dst.dims[dst.ndims - 2]),
      src_stride(stride(src, dst.ndims - 2)),
      nest(Nest::over(
          {leading_axes(row_major_desc(shape(dst))), leading_axes(src), leading_axes(weights)})) {
  const int cols = dst.ndims - 1;
  const auto merged_stride = row_stride(src, dst, cols);
  if (merged_stride && element_count(weights, 0, cols - 1) == 1) {
    rows *= std::exchange(count, 1);
    src_stride = *merged_stride;
  }
  if (!present(request.attr.live_rows) || count != 1) return;
  if (const auto step = row_stride(request.attr.live_rows, dst, cols))
    live = {request, *step, rows};
}

Desc packed_weights(const Kernels& kernels, const Desc& weights) {
  const int rank = weights.ndims;
  Order order = row_major(rank);
  std::swap(order[rank - 2], order[rank - 1]);
  return dense_desc(shape(weights), weights.data_type, order, {rank - 1, kernels.tile_cols});
}

Runner plan_matmul(Request& request, const Kernels& kernels, const ps_matmul_desc_t& op) {
  const Desc& dst = op.dst_desc;
  const int cols = dst.ndims - 1;
  const auto epilogue = EpiloguePlan::make(request.attr, op.bias_desc, dst, cols);
  if (!epilogue || !all_f32({&op.src_desc}) || !suits_float_tile(op.weights_desc)) return {};
  const Desc packed = packed_weights(kernels, op.weights_desc);
  if (!Copy::supports(op.weights_desc, packed)) return {};

  Staged src(PS_ARG_SRC, op.src_desc), weights(PS_ARG_WEIGHTS, op.weights_desc);
  if (!is_contiguous(op.src_desc, cols))
    src.copy_to(row_major_desc(shape(op.src_desc)), request, kernels);
  if (!same_layout(op.weights_desc, packed)) weights.copy_to(packed, request, kernels);

  const BatchOfProducts batch(request, src.desc(), packed, dst);
  GemmShape size{batch.count,          batch.rows, dst.dims[cols], 1, op.src_desc.dims[cols],
                 epilogue->reads_dst()};
  size.weights = packed.data_type;
  return Product{&kernels,         request.threads, size,      src,       weights,
                 batch.src_stride, batch.nest,      *epilogue, batch.live};
}

}  // namespace primserve
