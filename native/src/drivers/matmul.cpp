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
  std::optional<int64_t> flag_stride = {};  // set if only live rows are computed
  int64_t strips = 0;                       // scratch for their strips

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
    return advanced(weights_, offset(batch, 2), size_of(product_.shape.weights));
  }

  Output output(int64_t batch) const override {
    const int64_t row = batch * product_.shape.rows, stride = product_.epilogue.dst_stride();
    return {dst_ + row * stride, stride, &epilogue_, row, 0};
  }

  void locate(int64_t batch, Range rows, Range, int, const float** pointers) const override {
    const float* matrix = src_ + offset(batch, 1);
    for (int64_t row = rows.begin; row < rows.end; ++row)
      *pointers++ = matrix + row * product_.src_stride;
  }

 private:
  int64_t offset(int64_t batch, int operand) const {
    int64_t result = 0;
    if (batch)
      product_.batches.walk({batch, batch + 1}, [&](const Offsets& at) { result = at[operand]; });
    return result;
  }

  const Product& product_;
  const float* src_;
  const float* weights_;
  float* dst_;
  Epilogue epilogue_;
};

void Product::operator()(const Args& args) const {
  GemmShape wanted = shape;
  if (flag_stride) {
    wanted.strips = live_strips(kernels->tile_rows, args.get<uint8_t>(PS_ARG_LIVE_ROWS),
                                *flag_stride, shape.rows, args.scratch<Range>(strips));
  }
  gemm(*kernels, threads, wanted, Matrices(*this, args));
}

Desc leading_axes(Desc desc) {
  desc.ndims -= 2;
  return desc;
}

}  // namespace

BatchOfProducts::BatchOfProducts(const Attributes& attr, const Desc& src, const Desc& weights,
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
  if (present(attr.live_rows) && count == 1) flag_stride = row_stride(attr.live_rows, dst, cols);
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

  const BatchOfProducts batch(request.attr, src.desc(), packed, dst);
  GemmShape size{batch.count,          batch.rows, dst.dims[cols], 1, op.src_desc.dims[cols],
                 epilogue->reads_dst()};
  size.weights = packed.data_type;
  Product product{&kernels,  request.threads,  size, src, weights, batch.src_stride, batch.nest,
                  *epilogue, batch.flag_stride};
  if (batch.flag_stride) product.strips = request.reserve_scratch<Range>(size.rows);
  return product;
}

}  // namespace primserve
