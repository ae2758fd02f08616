#include "drivers/rnn_operands.h"

#include "drivers/gemm.h"

namespace primserve {
namespace {

// Covers the latency of L3. With one or two rows, the hardware does better by itself.
constexpr int kPrefetchBytes = 2048;

class Operands final : public GemmOperands {
 public:
  Operands(const Products& part, const Matrices& a, const Matrices& b, const Matrices& out)
      : part_(part), a_(a), b_(b), out_(out) {
    epilogue_.bias = part.bias.data;
    epilogue_.scale = epilogue_.addend_scale = 1;
    epilogue_.addend = part.accumulates ? out.data : nullptr;
    epilogue_.addend_stride = out.row;
  }

  const float* panels(int64_t batch) const override {
    return b_.data + offset(b_, batch) + part_.cols.begin * part_.depth;
  }

  // The column is what finds this product's addend or bias.
  Output output(int64_t batch) const override {
    return {out_.data + offset(out_, batch) + part_.cols.begin, out_.row, &epilogue_, 0,
            offset(part_.accumulates ? out_ : part_.bias, batch) + part_.cols.begin};
  }

  void locate(int64_t batch, Range rows, Range, int, const float** pointers) const override {
    const float* matrix = a_.data + offset(a_, batch);
    for (int64_t row = rows.begin; row < rows.end; ++row) *pointers++ = matrix + row * a_.row;
  }

 private:
  int64_t offset(const Matrices& matrices, int64_t batch) const {
    const int64_t count = part_.gates.size(), g = batch % count;
    return matrices.offset(part_.directions.begin + batch / count,
                           part_.gates.begin + (part_.last_gate_first ? count - 1 - g : g));
  }

  const Products& part_;
  const Matrices &a_, &b_, &out_;
  Epilogue epilogue_ = {};
};

Desc packed(const Kernels& kernels, const ps_rnn_desc_t& op, const Desc& weights,
            ps_data_type_t type) {
  const int cols = op.prop_kind == ps_backward ? 2 : 4, depth = 6 - cols;
  return dense_desc(shape(weights), type, {0, 1, 3, cols, depth}, {cols, kernels.tile_cols});
}

}  // namespace

Matrices layer_of(const Desc& desc, float* data, int64_t layer, int row_axis, int gate_axis) {
  if (!present(desc)) return {};
  return {data + layer * stride(desc, 0), stride(desc, row_axis), stride(desc, 1),
          stride(desc, gate_axis)};
}

void multiply(const Kernels& kernels, int threads, const Products& part, const Matrices& a,
              const Matrices& panels, const Matrices& out) {
  const int64_t batch = part.directions.size() * part.gates.size();
  const Operands operands(part, a, panels, out);
  if (threads > 1 || part.rows > kernels.tile_rows) {
    return gemm(kernels, threads,
                {batch, part.rows, part.cols.size(), 1, part.depth, part.accumulates}, operands);
  }
  // One strip reads each weight once, so blocks would only keep the tile from taking several
  // panels.
  const float* pointers[kMaxTileRows];
  for (int64_t i = 0; i < batch; ++i) {
    operands.locate(i, {0, part.rows}, {}, 0, pointers);
    const float* b = operands.panels(i);
    kernels.multiply(
        {.a = pointers,
         .rows = int(part.rows),
         .taps = 1,
         .depth = part.depth,
         .b = b,
         .panel_stride = part.depth * kernels.tile_cols,
         .cols = part.cols.size(),
         .accumulate = false,
         .out = operands.output(i),
         .prefetch = uintptr_t(b) + kPrefetchBytes,
         .prefetch_step = part.rows > 2 ? kernels.tile_cols * int64_t{sizeof(float)} : 0});
  }
}

bool RnnWeights::settle(const Kernels& kernels, const ps_rnn_desc_t& op, Desc& desc) {
  if (desc.format == ps_any) desc = packed(kernels, op, desc, desc.data_type);
  return Copy::supports(desc, packed(kernels, op, desc, ps_f32));
}

RnnWeights::RnnWeights(Request& request, const Kernels& kernels, int role, const Desc& desc)
    : role_(role), packed_(packed(kernels, request.op<ps_rnn_desc_t>(), desc, ps_f32)) {
  if (same_layout(desc, packed_)) return;
  copy_.emplace(kernels, desc, packed_);
  scratch_ = request.reserve_scratch<std::byte>(byte_size(packed_));
  if (desc.data_type != ps_s8) return;
  const std::vector<float>& scales = request.attr.rnn_weights_scales;
  for (int64_t g = 0, channels = desc.dims[4]; g < desc.dims[3]; ++g) {
    for (int64_t o = 0; o < round_up(channels, kernels.tile_cols); ++o) {
      factors_.push_back(o < channels ? 1 / scales[(g * channels + o) % scales.size()] : 0);
    }
  }
}

void RnnWeights::prepare(const Args& args, int threads) const {
  if (copy_) copy_->run(threads, args.get<void>(role_), args.scratch(scratch_));
  if (factors_.empty()) return;
  const int64_t width = blocking(packed_).block_dims[4], size = width * packed_.dims[2];
  const int64_t panels = byte_size(packed_) / sizeof(float) / size;
  parallel_ranges(threads, panels, size, [&](Range part, int) {
    for (int64_t panel = part.begin; panel < part.end; ++panel) {
      const float* factors = &factors_[panel * width % factors_.size()];
      float* row = args.scratch(scratch_) + panel * size;
      for (const float* end = row + size; row < end; row += width) {
        std::transform(row, row + width, factors, row, std::multiplies());
      }
    }
  });
}

Matrices RnnWeights::layer(const Args& args, int64_t index) const {
  return layer_of(packed_, copy_ ? args.scratch(scratch_) : args.get(role_), index, 2, 3);
}

void RnnData::read(const Index& first, float* values, int64_t count) const {
  const int64_t at = offset_of(desc_, first), step = stride(desc_, desc_.ndims - 1);
  if (desc_.data_type == ps_u8) {
    const uint8_t* src = static_cast<uint8_t*>(data_) + at;
    for (int64_t i = 0; i < count; ++i) values[i] = codes_.value(src[i * step]);
  } else {
    row_converter(ps_f32, ps_f32)(static_cast<float*>(data_) + at, step, values, 1, count);
  }
}

void RnnData::write(const Index& first, const float* values, int64_t count) const {
  const int64_t at = offset_of(desc_, first), step = stride(desc_, desc_.ndims - 1);
  if (desc_.data_type == ps_u8) {
    uint8_t* dst = static_cast<uint8_t*>(data_) + at;
    for (int64_t i = 0; i < count; ++i) dst[i * step] = codes_.code(values[i]);
  } else {
    row_converter(ps_f32, ps_f32)(values, 1, static_cast<float*>(data_) + at, step, count);
  }
}

}  // namespace primserve
