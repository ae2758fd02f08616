// How the int8 micro-kernel reads each format of block-quantised weights. primserve.h describes the
// words. A decoder stands for one block in each lane's column. The block is cut into steps, each of
// kGroups K groups of four codes, and weight = (code - zero) scale + offset within a step.
#pragma once

#include "kernels/weight_blocks.h"

namespace primserve::PS_ISA {

// Every other lane of a and then of b, from lane kFirst. A loop would not become one shuffle.
template <int kFirst, int... Lanes>
PS_INLINE Vec every_other(Vec a, Vec b) {
  if constexpr (sizeof...(Lanes) < kLanes) {
    return every_other<kFirst, Lanes..., kFirst + 2 * sizeof...(Lanes)>(a, b);
  } else {
    return Vec{(Lanes < kLanes ? a : b)[Lanes % kLanes]...};
  }
}

// One vector's share of a block in a panel.
struct BlockWords {
  PS_INLINE Bits operator[](int word) const { return Bits(load(first + word * kNr)); }

  // The first or the second f16 of a word.
  template <int kWhich>
  PS_INLINE Vec half(int word) const {
    const auto* halves = reinterpret_cast<const uint16_t*>(first + word * kNr);
    return every_other<kWhich>(load_float16(halves), load_float16(halves + kLanes));
  }

  const float* first;
};

// The `count` bits from bit `from` of each byte, moved to bit `to`.
PS_INLINE Bits byte_fields(Bits word, int from, int count, int to = 0) {
  // One shift does if its direction is known, and two are cheaper than a branch.
  const int both = __builtin_constant_p(from) ? (from < to ? from : to) : 0;
  return word >> (from - both) << (to - both) & ((1u << count) - 1) * 0x01010101u << to;
}

PS_INLINE Vec as_floats(Bits integers) { return __builtin_convertvector(Ints(integers), Vec); }

// What the kernel knows of a format as it is compiled. No steps means as many as its size gives.
template <int CodeBits, int Groups, int Steps, bool HasOffsets>
struct Format {
  static constexpr int kBits = CodeBits, kGroups = Groups, kSteps = Steps;
  static constexpr bool kHasOffsets = HasOffsets;
  // The types of GGUF that have offsets count their codes from 0.
  static constexpr bool kHasZero = Steps == 0 || !HasOffsets;
  PS_INLINE static int steps(const WeightBlocks& blocks) {
    return Steps ? Steps : blocks.size / (4 * Groups);
  }
};

// ps_weight_blocks_t.
template <int kBits, int kGroups, bool kHasOffsets>
struct PlainDecoder : Format<kBits, kGroups, 0, kHasOffsets> {
  PS_INLINE explicit PlainDecoder(BlockWords words) : words(words) {}

  PS_INLINE Vec scale(int) const { return Vec(words[0]); }
  PS_INLINE Vec offset(int) const { return Vec(words[1]); }
  PS_INLINE Bits codes(int step, int g) const {
    constexpr int kPerWord = 8 / kBits;
    const int word = 1 + kHasOffsets + step * (kGroups / kPerWord) + g / kPerWord;
    return byte_fields(words[word], g % kPerWord * kBits, kBits);
  }

  BlockWords words;
};

// Q4_0, Q5_0 and Q8_0, whose first word has the scales of two steps; and Q4_1 and Q5_1, where it
// has the scale and the offset of one.
template <int kBits, bool kHasOffsets>
struct SimpleDecoder : Format<kBits, 8, kHasOffsets ? 1 : 2, kHasOffsets> {
  PS_INLINE explicit SimpleDecoder(BlockWords words)
      : words(words), first(words.half<0>(0)), second(words.half<1>(0)) {}

  PS_INLINE Vec scale(int step) const { return step ? second : first; }
  PS_INLINE Vec offset(int) const { return second; }
  PS_INLINE Bits codes(int step, int g) const {
    const int word = 1 + step * kBits;
    if (kBits == 8) return words[word + g] ^ 0x80808080;
    const Bits low = byte_fields(words[word + kBits - 4 + g % 4], g / 4 * 4, 4);
    return kBits == 5 ? low | byte_fields(words[word], g, 1, 4) : low;
  }

  BlockWords words;
  Vec first, second;
};

// Q4_K and Q5_K. Three words hold the steps' scales and minimums, in six bits each.
template <int kBits>
struct MinimumsDecoder : Format<kBits, 8, 8, true> {
  PS_INLINE explicit MinimumsDecoder(BlockWords words)
      : words(words), units{words.half<0>(0), -words.half<1>(0)} {}

  PS_INLINE Vec scale(int step) const { return factor(0, step); }
  PS_INLINE Vec offset(int step) const { return factor(1, step); }
  PS_INLINE Bits codes(int step, int g) const {
    const Bits low = byte_fields(words[4 + 8 * (kBits - 4 + step / 2) + g], step % 2 * 4, 4);
    return kBits == 5 ? low | byte_fields(words[4 + g], step, 1, 4) : low;
  }

  PS_INLINE Vec factor(int which, int step) const {
    const Bits own = words[1 + which];
    const Bits four =
        step < 4 ? own : byte_fields(words[3], 4 * which, 4) | byte_fields(own, 6, 2, 4);
    return as_floats(four >> step % 4 * 8 & 63) * units[which];
  }

  BlockWords words;
  Vec units[2];
};

// Q6_K, whose steps of 16 weights have a scale of eight bits.
struct SixBitDecoder : Format<6, 4, 16, false> {
  PS_INLINE explicit SixBitDecoder(BlockWords words) : words(words), unit(words.half<0>(52)) {}

  PS_INLINE Vec scale(int step) const {
    return as_floats(Bits(Ints(words[48 + step / 4] << (24 - step % 4 * 8)) >> 24)) * unit;
  }
  PS_INLINE Vec offset(int) const { return Vec{}; }
  PS_INLINE Bits codes(int step, int g) const {
    const int half = step / 8, part = step / 2 % 4;
    return byte_fields(words[16 * half + step % 4 * 4 + g], part / 2 * 4, 4) |
           byte_fields(words[32 + 8 * half + step % 2 * 4 + g], 2 * part, 2, 4);
  }

  BlockWords words;
  Vec unit;
};

template <class T>
struct Tag {};

// Calls body(Tag<Decoder>).
template <class Body>
PS_INLINE auto with_decoder(const WeightBlocks& blocks, Body body) {
  switch (blocks.ggml_type) {
    case ps_ggml_none: break;
    case ps_ggml_q4_0: return body(Tag<SimpleDecoder<4, false>>{});
    case ps_ggml_q5_0: return body(Tag<SimpleDecoder<5, false>>{});
    case ps_ggml_q8_0: return body(Tag<SimpleDecoder<8, false>>{});
    case ps_ggml_q4_1: return body(Tag<SimpleDecoder<4, true>>{});
    case ps_ggml_q5_1: return body(Tag<SimpleDecoder<5, true>>{});
    case ps_ggml_q4_k: return body(Tag<MinimumsDecoder<4>>{});
    case ps_ggml_q5_k: return body(Tag<MinimumsDecoder<5>>{});
    case ps_ggml_q6_k: return body(Tag<SixBitDecoder>{});
  }
  return with_bits(blocks, [&]<int kBits>(Int<kBits>) {
    const auto plain = [&]<int kGroups>(Int<kGroups>) {
      return blocks.has_offsets ? body(Tag<PlainDecoder<kBits, kGroups, true>>{})
                                : body(Tag<PlainDecoder<kBits, kGroups, false>>{});
    };
    return blocks.step == 32 ? plain(Int<8>{}) : plain(Int<4>{});
  });
}

}  // namespace primserve::PS_ISA
