// To the driver of f32 products, a step of four bytes is one value, and a whole window one tap.
#include "drivers/byte_products.h"

#include "core/byte_panels.h"
#include "drivers/byte_source.h"
#include "drivers/convolution.h"
#include "drivers/gemm.h"
#include "drivers/integers.h"
#include "drivers/matmul.h"

namespace primserve {
namespace {

struct ByteProduct {
  void operator()(const Args& args) const;

  const Kernels* kernels;
  int threads;
  IntegerEpilogue epilogue;
  GemmShape shape;
  int64_t channels;  // of each tap
  Nest batches;      // over the batch's number, src and weights
  std::optional<ByteSource> source = {};
  std::vector<int32_t> offsets = {};  // of each step, from the start of its row
  // Without a window, rows lie `row_stride` apart, and a batch has rows of its own.
  // With one, they are its outputs, and a batch is a group of columns.
  std::optional<Window> window = {};
  int64_t row_stride = 0;
  LiveRows live = {};
};

class ByteRows final : public GemmOperands {
 public:
  ByteRows(const ByteProduct& product, const Args& args)
      : p_(product),
        bound_(product.epilogue, args),
        src_(product.source->read(args, bound_.integers)),
        weights_(args.get<int8_t>(PS_ARG_WEIGHTS)) {}

  const float* panels(int64_t batch) const override {
    return reinterpret_cast<const float*>(weights_ + p_.batches.at(batch)[2]);
  }

  Output output(int64_t batch) const override {
    return {nullptr, 0, &bound_.epilogue, p_.window ? 0 : batch * p_.shape.rows,
            p_.window ? batch * p_.shape.cols : 0};
  }

  void locate(int64_t batch, Range rows, Range, int, const float** pointers) const override {
    const uint8_t* src = src_ + p_.batches.at(batch)[1];
    for (int64_t row = rows.begin; row < rows.end;) {
      // Rows lie evenly apart up to the end of a line of pixels.
      int64_t at = row * p_.row_stride, step = p_.row_stride, end = rows.end;
      if (p_.window && !p_.row_stride) {
        const auto& [d, h, w] = p_.window->axes;
        const int64_t line = row / w.output, plane = line / h.output;
        step = w.stride * w.src_stride;
        at = plane / d.output * p_.window->batch_stride +
             plane % d.output * d.stride * d.src_stride +
             line % h.output * h.stride * h.src_stride + row % w.output * step;
        end = std::min(end, (line + 1) * w.output);
      }
      for (; row < end; ++row, at += step) *pointers++ = reinterpret_cast<const float*>(src + at);
    }
  }

  ByteGroups groups(Range rows) const override {
    const int64_t run = ceil_div(p_.channels, 4);
    const Range taps = p_.source->taps_inside(rows).value_or(Range{0, p_.shape.depth / run});
    return {p_.offsets.data(), run, taps.begin * run, taps.end * run};
  }

 private:
  const ByteProduct& p_;
  IntegerEpilogue::Bound bound_;
  const uint8_t* src_;
  const int8_t* weights_;
};

void ByteProduct::operator()(const Args& args) const {
  GemmShape wanted = shape;
  wanted.strips = live.strips(args, kernels->byte_tile_rows);
  gemm(*kernels, threads, wanted, ByteRows(*this, args));
}

// Works out where the tile finds the source. Empty if a window or its padding is absurdly large.
Runner reading(ByteProduct& product, Request& request, const Desc& src) {
  std::optional<Window>& window = product.window;
  product.source = window ? ByteSource::under(*window, request, src, product.channels)
                          : ByteSource(request, src, product.channels);
  if (!product.source) return {};
  for (int64_t tap = 0; tap < (window ? window->volume() : 1); ++tap) {
    const int64_t first = window ? window->tap(tap).offset : 0;
    if (first + product.channels > INT32_MAX) return {};
    for (int64_t at = 0; at < product.channels; at += 4)
      product.offsets.push_back(int32_t(first + at));
  }
  return std::move(product);
}

// Settles the weights, and fills in all that follows from them. `order` is as for in_byte_panels.
template <class Op>
std::optional<ByteProduct> product_of(Request& request, const Kernels& kernels, const Order& order,
                                      int outputs, int col_axis) {
  Op& op = request.op<Op>();
  Desc& weights = op.weights_desc;
  const bool by_rows = std::is_same_v<Op, ps_matmul_desc_t>;
  const auto epilogue = IntegerEpilogue::make(request.attr, op.src_desc, op.bias_desc, op.dst_desc,
                                              col_axis, by_rows);
  if (!epilogue || weights.data_type != ps_s8 || !element_count(weights) ||
      !is_contiguous(op.src_desc, col_axis))
    return {};
  const Desc wanted = in_byte_panels(weights, order, outputs, kernels.tile_cols);
  if (weights.format == ps_any) weights = wanted;
  if (!same_layout(weights, wanted)) return {};
  const BytePanels panels(weights);
  GemmShape shape{1, 0, weights.dims[outputs], 1, panels.steps, true};
  shape.panel_stride = panels.stride / 4;
  shape.weights = ps_s8;
  return ByteProduct{&kernels,
                     request.threads,
                     *epilogue,
                     shape,
                     weights.dims[order.back()],
                     Nest(std::vector<Nest::Loop>())};
}

template <class Op>
bool settle_images(Op& op) {
  if (op.prop_kind >= ps_backward) return false;
  settle(op.src_desc, channels_last(op.src_desc.ndims));
  settle(op.dst_desc, channels_last(op.dst_desc.ndims));
  settle(op.bias_desc, {0});
  return true;
}

}  // namespace

Runner plan_byte_matmul(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_matmul_desc_t>();
  for (Desc* desc : {&op.src_desc, &op.bias_desc, &op.dst_desc})
    settle(*desc, row_major(desc->ndims));
  const Desc &src = op.src_desc, &dst = op.dst_desc;
  const int cols = dst.ndims - 1, rows = cols - 1;
  Order order = row_major(dst.ndims);
  std::swap(order[rows], order[cols]);
  auto product = product_of<ps_matmul_desc_t>(request, kernels, order, cols, cols);
  if (!product) return {};
  const BatchOfProducts batch(request, src, op.weights_desc, dst);
  product->shape.batch = batch.count;
  product->shape.rows = batch.rows;
  product->row_stride = batch.src_stride;
  product->batches = batch.nest;
  product->live = batch.live;
  return reading(*product, request, src);
}

Runner plan_byte_convolution(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  if (!settle_images(op) || !settle_algorithm(op, ps_convolution_direct)) return {};
  Convolution conv(op);
  if (conv.transposed) return {};
  auto product = product_of<ps_convolution_desc_t>(
      request, kernels, inputs_last(op.weights_desc, conv.grouped), conv.grouped, 1);
  if (!product) return {};
  product->shape.batch = conv.groups;
  product->shape.rows = conv.window.batch * conv.window.output_pixels();
  const Nest::Loop groups{conv.groups, {1, conv.inputs, stride(op.weights_desc, 0)}};
  product->batches = Nest(std::vector{groups});
  product->window = conv.window;
  if (conv.is_pointwise())
    product->row_stride = row_stride(op.src_desc, op.src_desc, 1).value_or(0);
  return reading(*product, request, op.src_desc);
}

// A sample with spatial axes is one window.
Runner plan_byte_inner_product(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_inner_product_desc_t>();
  if (!settle_images(op) || op.src_desc.ndims > 5) return {};
  const Desc& src = op.src_desc;
  auto product = product_of<ps_inner_product_desc_t>(request, kernels,
                                                     inputs_last(op.weights_desc, false), 0, 1);
  if (!product) return {};
  product->shape.rows = src.dims[0];
  if (src.ndims == 2) {
    product->row_stride = stride(src, 0);
  } else {
    Shape pixel(src.ndims, 1);
    pixel[0] = src.dims[0];
    const ps_dims_t ones = {1, 1, 1}, zeros[2] = {};
    product->window.emplace(src, row_major_desc(pixel), src.dims + 2, ones, zeros[0], zeros);
  }
  return reading(*product, request, src);
}

}  // namespace primserve
