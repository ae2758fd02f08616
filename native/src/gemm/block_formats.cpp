#include "gemm/block_formats.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/error.h"
#include "core/narrow_float.h"

namespace primserve {
namespace {

// The dot product of such a block of an int8 source fits 32 bits.
constexpr int kLargestInt8Block = 32768;
// The bytes of a panel of such blocks fit an int.
constexpr int kLargestBlock = 1 << 24;

// The type, bits, size, words, zero, offsets, the source's block, and the step.
constexpr WeightBlocks kGgmlTypes[] = {
    {ps_ggml_q4_0, 4, 64, 9, 8, false, 32, 32},    {ps_ggml_q5_0, 5, 64, 11, 16, false, 32, 32},
    {ps_ggml_q4_1, 4, 32, 5, 0, true, 32, 32},     {ps_ggml_q5_1, 5, 32, 6, 0, true, 32, 32},
    {ps_ggml_q8_0, 8, 64, 17, 128, false, 32, 32}, {ps_ggml_q4_k, 4, 256, 36, 0, true, 32, 32},
    {ps_ggml_q5_k, 5, 256, 44, 0, true, 32, 32},   {ps_ggml_q6_k, 6, 256, 53, 32, false, 32, 16},
};

float half_at(const uint8_t* bytes) {
  Float16 half;
  std::memcpy(&half, bytes, sizeof half);
  return float(half);
}

void dequantize_plain(const WeightBlocks& blocks, const uint32_t* words, float* weights) {
  const double scale = std::bit_cast<float>(*words++),
               offset = blocks.has_offsets ? std::bit_cast<float>(*words++) : 0;
  for (int k = 0, per_word = 32 / blocks.bits; k < blocks.size; ++k) {
    const int i = k % per_word;
    const int code = words[k / per_word] >> (i % 4 * 8 + i / 4 * blocks.bits);
    weights[k] = float(((code & (2 * blocks.zero - 1)) - blocks.zero) * scale + offset);
  }
}

// Two parts of 32 weights with a scale each, or one with a scale and an offset.
void dequantize_simple(const WeightBlocks& blocks, const uint8_t* bytes, float* weights) {
  const float offset = blocks.has_offsets ? half_at(bytes + 2) : -0.f;
  for (int part = 0; part < blocks.size / 32; ++part) {
    const float scale = half_at(bytes + 2 * part);
    const uint8_t *rest = bytes + 4 + part * 4 * blocks.bits, *low = rest + 4 * (blocks.bits - 4);
    for (int i = 0; i < 32; ++i) {
      const int fifth = blocks.bits == 5 ? rest[i % 4] >> i / 4 & 1 : 0;
      const int code =
          blocks.bits == 8 ? rest[i] ^ 128 : (low[i % 16] >> i / 16 * 4 & 15) + 16 * fifth;
      *weights++ = scale * float(code - blocks.zero) + offset;
    }
  }
}

// Q4_K and Q5_K: eight parts of 32 weights, each with a scale and a minimum of six bits.
void dequantize_with_minimums(const WeightBlocks& blocks, const uint8_t* bytes, float* weights) {
  const uint8_t *fields = bytes + 4, *fifths = bytes + 16, *low = fifths + 32 * (blocks.bits - 4);
  for (int part = 0; part < 8; ++part) {
    const auto factor = [&](int which) {
      const int own = fields[4 * which + part % 4];
      const int field = part < 4 ? own & 63 : (fields[4 + part] >> 4 * which & 15) | own >> 6 << 4;
      return half_at(bytes + 2 * which) * float(field);
    };
    const float scale = factor(0), minimum = factor(1);
    for (int i = 0; i < 32; ++i) {
      const int fifth = blocks.bits == 5 ? fifths[i] >> part & 1 : 0;
      const int code = (low[part / 2 * 32 + i] >> part % 2 * 4 & 15) + 16 * fifth;
      *weights++ = scale * float(code) - minimum;
    }
  }
}

// Two halves of four parts of 32 weights. Every 16 have a scale of eight bits.
void dequantize_q6_k(const uint8_t* bytes, float* weights) {
  const uint8_t *highs = bytes + 128, *scales = bytes + 192;
  const float unit = half_at(bytes + 208);
  for (int k = 0; k < 256; ++k) {
    const int half = k / 128, part = k / 32 % 4;
    const int low = bytes[64 * half + k % 64] >> part / 2 * 4 & 15,
              high = highs[32 * half + k % 32] >> 2 * part & 3;
    weights[k] = unit * float(int8_t(scales[k / 16])) * float(low + 16 * high - 32);
  }
}

}  // namespace

WeightBlocks blocks_of(const ps_weight_blocks_t& plain) {
  const auto [bits, size, has_offsets, int8_src] = plain;
  require(bits == 2 || bits == 4 || bits == 8, "expected codes of 2, 4 or 8 bits, got ", bits);
  require(
      size > 0 && size % kBlockUnit == 0 && size <= (int8_src ? kLargestInt8Block : kLargestBlock),
      "blocks of ", size, " weights are not supported");
  return {.ggml_type = ps_ggml_none,
          .bits = bits,
          .size = size,
          .words = (has_offsets ? 2 : 1) + size * bits / 32,
          .zero = 1 << (bits - 1),
          .has_offsets = bool(has_offsets),
          .source_block = int8_src ? size : 0,
          .step = size % (2 * kBlockUnit) ? kBlockUnit : 2 * kBlockUnit};
}

WeightBlocks blocks_of(ps_ggml_type_t type) {
  const auto found = std::ranges::find(kGgmlTypes, type, &WeightBlocks::ggml_type);
  require(found != std::end(kGgmlTypes), "type ", int(type), " of GGUF is not supported");
  return *found;
}

void dequantize_block(const WeightBlocks& blocks, const uint32_t* words, float* weights) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(words);
  if (!blocks.ggml_type) return dequantize_plain(blocks, words, weights);
  if (blocks.ggml_type == ps_ggml_q6_k) return dequantize_q6_k(bytes, weights);
  (blocks.size == 256 ? dequantize_with_minimums : dequantize_simple)(blocks, bytes, weights);
}

}  // namespace primserve
