// To the driver of f32 products, a step of four bytes is one value. The tile reads each row in one
// piece, so a window's taps are gathered for each strip, while they are in L1.
#include "drivers/byte_products.h"

#include "core/byte_panels.h"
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
  // Without a window, rows lie `row_stride` apart, and a batch has rows of its own.
  // With one, they are its outputs, and a batch is a group of columns.
  std::optional<Window> window = {};
  int64_t row_stride = 0;
  std::optional<int64_t> flag_stride = {};  // set if only live rows are computed
  int64_t strips = 0;                       // scratch for their strips
  int64_t gathered = 0;                     // scratch for a strip of each thread

  int64_t strip_bytes() const {
    return round_up(kernels->byte_tile_rows * shape.depth * 4, kAlignment);
  }
};

class ByteRows final : public GemmOperands {
 public:
  ByteRows(const ByteProduct& product, const Args& args)
      : p_(product),
        src_(args.get<uint8_t>(PS_ARG_SRC)),
        weights_(args.get<int8_t>(PS_ARG_WEIGHTS)),
        gathered_(args.scratch<uint8_t>(product.gathered)),
        bound_(product.epilogue, args),
        in_place_(!bound_.integers.flip && product.channels == product.shape.depth * 4) {}

  const float* panels(int64_t batch) const override {
    return reinterpret_cast<const float*>(weights_ + offset(batch, 2));
  }

  Output output(int64_t batch) const override {
    return {nullptr, 0, &bound_.epilogue, p_.window ? 0 : batch * p_.shape.rows,
            p_.window ? batch * p_.shape.cols : 0};
  }

  void locate(int64_t batch, Range rows, Range, int thread, const float** pointers) const override {
    const uint8_t* src = src_ + offset(batch, 1);
    const int64_t bytes = p_.shape.depth * 4;
    uint8_t* const strip = gathered_ + thread * p_.strip_bytes();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      uint8_t* room = strip + (row - rows.begin) * bytes;
      const uint8_t* found = src + row * p_.row_stride;
      if (p_.window && !p_.row_stride) {
        found = gather(src, row, room);
      } else if (!in_place_) {
        found = static_cast<uint8_t*>(std::memcpy(room, found, p_.channels));
      }
      *pointers++ = reinterpret_cast<const float*>(found);
    }
    if (bound_.integers.flip)
      std::transform(strip, strip + rows.size() * bytes, strip, [](uint8_t x) { return x ^ 128; });
  }

 private:
  int64_t offset(int64_t batch, int operand) const {
    int64_t result = 0;
    if (batch)
      p_.batches.walk({batch, batch + 1}, [&](const Offsets& at) { result = at[operand]; });
    return result;
  }

  // The padding holds the zero point. What fills a tap up to whole steps meets weights of 0.
  const uint8_t* gather(const uint8_t* src, int64_t pixel, uint8_t* const room) const {
    const auto& [d, h, w] = p_.window->axes;
    const int64_t line = pixel / w.output, x = pixel - line * w.output;
    const int64_t plane = line / h.output, y = line - plane * h.output;
    const int64_t n = d.output == 1 ? plane : plane / d.output, z = plane - n * d.output;
    const Range zs = d.taps_inside(z), ys = h.taps_inside(y), xs = w.taps_inside(x);
    const int64_t channels = p_.channels, padded = round_up(channels, 4),
                  step = w.spacing * w.src_stride;
    if (zs.size() * ys.size() * xs.size() != p_.window->volume()) {
      std::memset(room, bound_.integers.zeros ? *bound_.integers.zeros : 0, p_.shape.depth * 4);
      if (!xs.size()) return room;
    }
    src += n * p_.window->batch_stride + w.input_at(x, xs.begin) * w.src_stride;
    for (int64_t kz = zs.begin; kz < zs.end; ++kz) {
      for (int64_t ky = ys.begin; ky < ys.end; ++ky) {
        const uint8_t* from =
            src + d.input_at(z, kz) * d.src_stride + h.input_at(y, ky) * h.src_stride;
        if (in_place_) return from;
        uint8_t* to = room + ((kz * h.kernel + ky) * w.kernel + xs.begin) * padded;
        if (step == padded && channels == padded) {
          std::memcpy(to, from, xs.size() * channels);
        } else if (step == 3 && channels == 3) {
          // An image's taps are too short for a call each. All but the last take a byte of the
          // next.
          const int64_t last = xs.size() - 1;
          for (int64_t i = 0; i < last; ++i) std::memcpy(to + i * 4, from + i * 3, 4);
          std::memcpy(to + last * 4, from + last * 3, 3);
        } else {
          for (int64_t i = 0; i < xs.size(); ++i)
            std::memcpy(to + i * padded, from + i * step, channels);
        }
      }
    }
    return room;
  }

  const ByteProduct& p_;
  const uint8_t* src_;
  const int8_t* weights_;
  uint8_t* gathered_;
  IntegerEpilogue::Bound bound_;
  bool in_place_;
};

void ByteProduct::operator()(const Args& args) const {
  GemmShape wanted = shape;
  if (flag_stride) {
    wanted.strips = live_strips(kernels->byte_tile_rows, args.get<uint8_t>(PS_ARG_LIVE_ROWS),
                                *flag_stride, shape.rows, args.scratch<Range>(strips));
  }
  gemm(*kernels, threads, wanted, ByteRows(*this, args));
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
  ByteProduct product{&kernels,
                      request.threads,
                      *epilogue,
                      shape,
                      weights.dims[order.back()],
                      Nest(std::vector<Nest::Loop>())};
  product.gathered = request.reserve_scratch<uint8_t>(product.strip_bytes() * request.threads);
  return product;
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
  const BatchOfProducts batch(request.attr, src, op.weights_desc, dst);
  product->shape.batch = batch.count;
  product->shape.rows = batch.rows;
  product->row_stride = batch.src_stride;
  product->batches = batch.nest;
  product->flag_stride = batch.flag_stride;
  if (batch.flag_stride) product->strips = request.reserve_scratch<Range>(batch.rows);
  return *product;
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
  return *product;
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
  return *product;
}

}  // namespace primserve
