#include "primitives/rnn/operands.h"

#include "gemm/gemm.h"
#include "kernels/gemm.h"

namespace primserve {
namespace {

// Covers the latency of L3. With one or two rows, the hardware does better by itself.
constexpr int kPrefetchBytes = 2048;

Desc packed(const Kernels& kernels, const ps_rnn_desc_t& op, const Desc& weights,
            ps_data_type_t type) {
  const int cols = op.prop_kind == ps_backward ? 2 : 4, k = 6 - cols;
  return dense_desc(shape(weights), type, {0, 1, 3, cols, k}, {cols, kernels.gemm->f32.nr});
}

}  // namespace

Matrices layer_of(const Desc& desc, float* data, int64_t layer, int row_axis, int gate_axis) {
  if (!present(desc)) return {};
  return {data + layer * stride(desc, 0), stride(desc, row_axis), stride(desc, 1),
          stride(desc, gate_axis)};
}

void multiply(const Kernels& kernels, int threads, const GateGemms& part, const Matrices& a,
              const Matrices& panels, const Matrices& out) {
  const GemmKernel& kernel = kernels.gemm->f32;
  const int64_t gates = part.gates.size(), batch = part.directions.size() * gates,
                left = part.cols.begin;
  Epilogue epilogue = {};
  epilogue.bias = part.bias.data;
  epilogue.scale = epilogue.addend_scale = 1;
  epilogue.addend = part.accumulates ? out.data : nullptr;
  epilogue.addend_stride = out.row;
  const auto operands = [&](int64_t i) {
    const int64_t d = part.directions.begin + i / gates,
                  g = part.gates.begin + (part.last_gate_first ? gates - 1 - i % gates : i % gates);
    // The epilogue finds this gate's addend or bias by the output's column.
    const int64_t col = (part.accumulates ? out : part.bias).offset(d, g) + left;
    return GemmOperands{a.data + a.offset(d, g),
                        a.row * kFloatBytes,
                        panels.data + panels.offset(d, g) + left * part.k,
                        {out.data + out.offset(d, g) + left, out.row, &epilogue, 0, col}};
  };
  if (threads > 1 || part.rows > kernel.mr)
    return gemm(kernel, threads, {batch, part.rows, part.cols.size(), 1, part.k, part.accumulates},
                operands);
  // One row tile reads each weight once, so blocking would only keep it from spanning several
  // panels.
  for (int64_t i = 0; i < batch; ++i) {
    const GemmOperands own = operands(i);
    TileArgs tile{.kc = part.k,
                  .b = own.b,
                  .panel_stride = part.k * kernel.nr * kFloatBytes,
                  .cols = part.cols.size(),
                  .out = own.c,
                  .prefetch = uintptr_t(own.b) + kPrefetchBytes,
                  .prefetch_step = part.rows > 2 ? kernel.nr * kFloatBytes : 0};
    gemm_block(kernel, tile, own.a, own.lda, int(part.rows));
  }
}

bool RnnWeights::resolve_layout(const Kernels& kernels, const ps_rnn_desc_t& op, Desc& desc) {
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
    for (int64_t o = 0; o < round_up(channels, kernels.gemm->f32.nr); ++o) {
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
