#include "gemm/weights.h"

#include "gemm/gemm.h"
#include "kernels/gemm_blocks.h"
#include "kernels/gemm_int8.h"
#include "platform/thread_pool.h"
#include "tensor/copy.h"
#include "tensor/int8_panels.h"
#include "tensor/layout.h"
#include "tensor/quantization.h"

namespace primserve {
namespace {

Desc in_panels(const Desc& weights, const Order& order, int n_axis, int nr) {
  return dense_desc(shape(weights), weights.data_type, order, {n_axis, nr});
}

std::optional<StagedOperand> f32_rows(const WeightKind&, Request& request, const Kernels& kernels,
                                      const Desc& src, int64_t) {
  return stage(request, kernels, PS_ARG_SRC, src,
               is_contiguous(src, src.ndims - 1) ? src : row_major_desc(shape(src)));
}

std::optional<StagedOperand> u8_rows(const WeightKind&, Request& request, const Kernels&,
                                     const Desc& src, int64_t run) {
  if (run == 0 || !is_contiguous(src, src.ndims - 1)) return {};
  StagedOperand a = stage_as_u8(request, src, run);
  for (int64_t at = 0; at < src.dims[src.ndims - 1]; at += run) {
    if (!add_k_run(a, at, run)) return {};
  }
  return a;
}

// What so many values of a source take once they are rounded to int8.
int64_t int8_bytes(const WeightBlocks& blocks, int64_t values) {
  return values / blocks.step * (kSourceHeaderBytes + blocks.step);
}

std::optional<StagedOperand> int8_blocks(const WeightKind& kind, Request& request,
                                         const Kernels& kernels, const Desc& src, int64_t) {
  const WeightBlocks blocks = kind.blocks;
  const auto rows = stage(request, kernels, PS_ARG_SRC, src, row_major_desc(shape(src)));
  Shape sizes = shape(src);
  const int64_t k = sizes.back(), count = element_count(src, 0, src.ndims - 1);
  const int64_t row_bytes = spaced(int8_bytes(blocks, k) / kFloatBytes) * kFloatBytes;
  sizes.back() = row_bytes;
  if (!rows || row_bytes > INT32_MAX) return {};
  const int64_t at = request.reserve_scratch<char>(count * row_bytes);
  const auto read = [=, &kernels, threads = request.threads](const Args& args) {
    const float* values = static_cast<const float*>(rows->read(args));
    parallel_ranges(threads, count, k, [&](Range part, int) {
      for (int64_t row = part.begin; row < part.end; ++row) {
        kernels.int8_blocks->quantize(blocks, values + row * k, k,
                                      args.scratch<char>(at) + row * row_bytes);
      }
    });
    return args.scratch<void>(at);
  };
  return StagedOperand{row_major_desc(sizes, ps_u8), read};
}

constexpr WeightKind kKinds[] = {
    {ps_f32, false, [](const Kernels& in) { return in.gemm->f32; }, in_panels, f32_rows},
    {ps_bf16, false, [](const Kernels& in) { return in.gemm->bf16; }, in_panels, f32_rows},
    {ps_f16, false, [](const Kernels& in) { return in.gemm->f16; }, in_panels, f32_rows},
    {ps_s8, true, [](const Kernels& in) { return in.int8->gemm; }, in_int8_panels, u8_rows},
};

}  // namespace

const WeightKind* WeightKind::of(const Desc& src, const Desc& weights) {
  const auto found = std::ranges::find(kKinds, weights.data_type, &WeightKind::type);
  if (found == std::end(kKinds)) return nullptr;
  return (found->is_quantized ? is_8_bit(src) && element_count(weights) : all_f32({&src}))
             ? found
             : nullptr;
}

WeightKind WeightKind::of(const WeightBlocks& blocks) {
  const auto of_f32 = [](const Kernels& in) { return in.blocks->gemm; };
  const auto of_int8 = [](const Kernels& in) { return in.int8_blocks->gemm; };
  return blocks.source_block ? WeightKind{ps_s32, false, of_int8, in_panels, int8_blocks, blocks}
                             : WeightKind{ps_s32, false, of_f32, in_panels, f32_rows, blocks};
}

GemmKernel WeightKind::kernel_in(const Kernels& kernels) const {
  GemmKernel found = kernel(kernels);
  if (!blocks.size) return found;
  found.blocks = blocks;
  found.kr = blocks.size;
  found.nr /= 1 + blocks.gated;
  found.a_bytes = int(blocks.source_block ? int8_bytes(blocks, blocks.size) : blocks.size * 4);
  found.b_bytes = int(words_per_group(blocks) * sizeof(int32_t));
  return found;
}

bool resolve_packed(const WeightKind& kind, const Kernels& kernels, Desc& weights,
                    const Order& order, int n_axis) {
  Desc packed = kind.pack_b(weights, order, n_axis, kind.kernel_in(kernels).nr);
  if (weights.format == ps_any) weights = packed;
  packed.layout_desc.blocking.offset_padding = blocking(weights).offset_padding;
  return same_layout(weights, packed);
}

std::optional<StagedOperand> stage(Request& request, const Kernels& kernels, int role,
                                   const Desc& given, const Desc& wanted) {
  if (same_layout(given, wanted))
    return StagedOperand{wanted, [role](const Args& args) { return args.get<void>(role); }};
  if (!Copy::supports(given, wanted)) return {};
  return StagedOperand{
      wanted, [=, copy = Copy(kernels, given, wanted), threads = request.threads,
               at = request.reserve_scratch<std::byte>(byte_size(wanted))](const Args& args) {
        copy.run(threads, args.get<void>(role), args.scratch<void>(at));
        compensate(wanted, args.scratch<void>(at));
        return args.scratch<void>(at);
      }};
}

void copy_as_u8(ps_data_type_t type, const uint8_t* from, int64_t count, uint8_t* to) {
  if (type == ps_u8) return void(std::memcpy(to, from, count));
  std::transform(from, from + count, to, [](uint8_t x) { return x ^ 128; });
}

StagedOperand stage_as_u8(Request& request, const Desc& src, int64_t run) {
  const ps_data_type_t type = src.data_type;
  if ((type == ps_u8 && run % 4 == 0) || !element_count(src))
    return {src, [](const Args& args) { return args.get<void>(PS_ARG_SRC); }};
  Index last = {};
  for (int axis = 0; axis < src.ndims; ++axis) last[axis] = src.dims[axis] - 1;
  const int64_t size = offset_of(src, last) + 1,
                at = request.reserve_scratch<uint8_t>(size + kInt8Overread);
  return {src, [=, threads = request.threads](const Args& args) {
            parallel_ranges(threads, size, 1, [&](Range part, int) {
              copy_as_u8(type, args.get<uint8_t>(PS_ARG_SRC) + part.begin, part.size(),
                         args.scratch<uint8_t>(at) + part.begin);
            });
            return args.scratch<void>(at);
          }};
}

bool add_k_run(StagedOperand& a, int64_t offset, int64_t run) {
  // A panel's sums of weights are 32 bits too, which holds 2^24 values of -128.
  a.k_run = ceil_div(run, 4);
  if (offset + run > INT32_MAX || std::ssize(a.k_offsets) + a.k_run > (1 << 24) / 4) return false;
  for (int64_t at = 0; at < run; at += 4) a.k_offsets.push_back(int32_t(offset + at));
  return true;
}

}  // namespace primserve
