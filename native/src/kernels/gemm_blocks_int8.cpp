// int8 times block-quantised weights, and the quantisation of the source by the same blocks. It is
// compiled again for each extension with a dot product. The codes are its unsigned operand.
//
// The weights stand still: one step of a panel is decoded into registers, and all the tile's rows
// pass it, with their f32 sums in L1. So decoding costs little from a few rows on, B is read once,
// and a row's arithmetic is the same in any tile.
#include "kernels/block_decoders.h"
#include "kernels/math.h"

namespace primserve::PS_ISA {
namespace {

// Decoding a step takes as long as one or two rows do.
constexpr int kTileRows = 32;
// So many rows at a time give the eight chains that hide the latency of a dot product.
constexpr int kRowsAtOnce = 4;

// Where three words lie before the s8 values of a step of the source: its f32 scale; the s32 that
// begins a dot product, and so centres the codes; and the f32 sum, which an offset multiplies.
constexpr int kScale = 0, kCompensation = 4, kSum = 8;
static_assert(kSum + 4 == kSourceHeaderBytes);

using PanelRow = Vec[kTileVectors];

template <class T>
PS_INLINE T read(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
PS_INLINE void write(void* destination, T value) {
  __builtin_memcpy(destination, &value, sizeof value);
}

PS_INLINE Ints splat_word(const char* source) { return read<int32_t>(source) + Ints{}; }

template <int Rows, class Body>
PS_INLINE void for_each_sum(Body body) {
  PS_UNROLL for (int row = 0; row < Rows; ++row) {
    PS_UNROLL for (int v = 0; v < kTileVectors; ++v) body(row, v);
  }
}

// One step of a panel, decoded. `V` is always Ints: as a parameter, it lets instruction sets with a
// dot product lack the functions that stand in for one.
template <class Decoder, class V = Ints>
struct Step {
  static constexpr int kGroups = Decoder::kGroups, kSourceBytes = kSourceHeaderBytes + 4 * kGroups;
  // Without VNNI, products are added in 16 bits. Whole bytes would not fit, so they go as nibbles.
  static constexpr int kPlanes = kDotSaturates && Decoder::kBits == 8 ? 2 : 1;
  static constexpr int kFitting = INT16_MAX / (2 * 127 * ((1 << Decoder::kBits / kPlanes) - 1));
  static constexpr int kGroupsIn16Bits = kFitting < kGroups ? kFitting : kGroups;

  PS_INLINE void decode(int v, const Decoder& decoder, int step) {
    scales[v] = decoder.scale(step);
    offsets[v] = decoder.offset(step);
    PS_UNROLL for (int g = 0; g < kGroups; ++g) {
      const Bits whole = decoder.codes(step, g);
      PS_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
        codes[plane][g][v] = V(kPlanes == 1 ? whole : byte_fields(whole, 4 * plane, 4));
      }
    }
  }

  template <int Rows>
  PS_INLINE void add_dots(const char* const (&a)[Rows], V (&dots)[Rows][kTileVectors]) const {
    const auto values = [&](int row, int g) {
      return V(splat_word(a[row] + kSourceHeaderBytes + 4 * g));
    };
    if constexpr (!kDotSaturates) {
      PS_UNROLL for (int g = 0; g < kGroups; ++g) {
        for_each_sum<Rows>([&](int row, int v) {
          dots[row][v] = dot(dots[row][v], codes[0][g][v], values(row, g));
        });
      }
    } else {
      PS_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
        PS_UNROLL for (int first = 0; first < kGroups; first += kGroupsIn16Bits) {
          decltype(dot_pairs(V{}, V{})) pairs[Rows][kTileVectors] = {};
          PS_UNROLL for (int g = first; g < first + kGroupsIn16Bits; ++g) {
            for_each_sum<Rows>([&](int row, int v) {
              pairs[row][v] += dot_pairs(codes[plane][g][v], values(row, g));
            });
          }
          for_each_sum<Rows>(
              [&](int row, int v) { dots[row][v] += add_pairs(pairs[row][v]) * (plane ? 16 : 1); });
        }
      }
    }
  }

  // The rows' steps lie `at` bytes into them.
  template <int Rows>
  PS_INLINE void multiply(const void* const* rows, int64_t at, bool has_offsets,
                          PanelRow* sums) const {
    const char* a[Rows];
    PS_UNROLL for (int row = 0; row < Rows; ++row) a[row] =
        static_cast<const char*>(rows[row]) + at;
    V dots[Rows][kTileVectors];
    for_each_sum<Rows>([&](int row, int v) { dots[row][v] = splat_word(a[row] + kCompensation); });
    add_dots(a, dots);
    for_each_sum<Rows>([&](int row, int v) {
      Vec x = sums[row][v];
      if (has_offsets) x = fma(splat(read<float>(a[row] + kSum)), offsets[v], x);
      sums[row][v] =
          fma(as_floats(Bits(dots[row][v])) * scales[v], splat(read<float>(a[row] + kScale)), x);
    });
  }

  V codes[kPlanes][kGroups][kTileVectors];
  PanelRow scales, offsets;
};

template <class Decoder, int... Vectors>
[[gnu::noinline]] void add_panel(const TileArgs& args, const float* words, PanelRow* sums) {
  if constexpr (sizeof...(Vectors) < kTileVectors) {
    add_panel<Decoder, Vectors..., sizeof...(Vectors)>(args, words, sums);
  } else {
    const WeightBlocks blocks = args.blocks;
    const void* const* const a = args.a;
    const int rows = args.rows, steps = Decoder::steps(blocks);
    const int64_t block_words = blocks.words * kNr, step_bytes = block_words * 4 / steps;
    // Enough for a step's codes and its share of the scales.
    constexpr int kLines = ((Decoder::kGroups * Decoder::kBits / 8 + 1) * kNr * 4 + 63) / 64;
    uintptr_t ahead = uintptr_t(words) + kPrefetchDistance;
    int64_t at = 0;
    for (const float* end = words + args.kc * block_words; words < end; words += block_words) {
      const Decoder decoders[] = {{{words + Vectors * kLanes}, blocks}...};
      for (int index = 0; index < steps; ++index, at += Step<Decoder>::kSourceBytes) {
        PS_UNROLL for (int line = 0; line < kLines; ++line)
            __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64 * line));
        ahead += step_bytes;
        Step<Decoder> step;
        (step.decode(Vectors, decoders[Vectors], index), ...);
        int row = 0;
        for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce)
          step.template multiply<kRowsAtOnce>(a + row, at, Decoder::has_offsets(blocks),
                                              sums + row);
        for (; row < rows; ++row)
          step.template multiply<1>(a + row, at, Decoder::has_offsets(blocks), sums + row);
      }
    }
  }
}

// Writes the first `cols` columns of a panel, at column `left` of the output.
template <int Vectors>
PS_INLINE void finish_panel(const TileArgs& args, const PanelRow* sums, int64_t left,
                            int64_t cols) {
  const Output out = args.out;
  for (int row = 0; row < args.rows; ++row) {
    const auto result = [&](int v) {
      const Vec x = sums[row][v];
      return Vectors == kTileVectors ? x : x * logistic(x) * sums[row][v + Vectors];
    };
    if (cols >= Vectors * kLanes) {
      Accumulators<1, Vectors> whole{kLanes};
      whole.each([&](Vec& x, int, int col, int) { x = result(col / kLanes); });
      whole.finish(out, row, left);
    } else {
      for_each_vector(cols, [&](int64_t col, int lanes) {
        Accumulators<1, 1> part{lanes};
        part.values[0][0] = result(int(col / kLanes));
        part.finish(out, row, left + col);
      });
    }
  }
}

// A gated panel has half as many columns: the gate's are its first vectors, and the others' its
// last.
void gemm_blocks_int8(const TileArgs& args) {
  const auto add = with_decoder(args.blocks, []<class Decoder>() { return &add_panel<Decoder>; });
  const int width = args.blocks.gated ? kNr / 2 : kNr;
  const char* panel = static_cast<const char*>(args.b);
  for (int64_t left = 0; left < args.cols; left += width, panel += args.panel_stride) {
    const int64_t cols = args.cols - left < width ? args.cols - left : width;
    PanelRow sums[kTileRows];
    for (int row = 0; row < args.rows; ++row) {
      Accumulators<1, kTileVectors>{kLanes}.prefetch(args.out, row, left);
      for (Vec& x : sums[row]) x = Vec{};
      if (args.accumulate)
        __builtin_memcpy(sums[row], args.out.data + row * args.out.stride + left, cols * 4);
    }
    add(args, reinterpret_cast<const float*>(panel), sums);
    args.blocks.gated ? finish_panel<kTileVectors / 2>(args, sums, left, cols)
                      : finish_panel<kTileVectors>(args, sums, left, cols);
  }
  apply_post_ops(args.out, 0, args.rows, args.cols);
}

// Compared as integers, NaN is the largest magnitude. It then spoils the row's results as it
// should.
PS_INLINE Vec larger_magnitude(Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); }

// Lane i of the result combines all lanes of vectors[i].
template <class Combine>
PS_INLINE Vec reduce_each(Vec (&vectors)[kLanes], Combine combine) {
  PS_UNROLL for (int count = kLanes / 2; count > 0; count /= 2) {
    PS_UNROLL for (int i = 0; i < count; ++i) {
      const Vec a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = combine(every_other<0>(a, b), every_other<1>(a, b));
    }
  }
  return vectors[0];
}

template <int kStep>
PS_INLINE Vec partial_peaks(const float* src, int size) {
  Vec peak = {};
  for (const float* end = src + size; src < end; src += kStep) {
    PS_UNROLL for (int at = 0; at < kStep; at += kLanes) {
      peak = larger_magnitude(peak, Vec(Ints(load(src + at)) & INT32_MAX));
    }
  }
  return peak;
}

// Writes one step's s8 values. Returns partial sums of them.
template <int kStep>
PS_INLINE Vec round_step(const float* src, float inverse, char* dst) {
  // Adding this and taking it away again rounds to nearest even.
  constexpr float kRounder = 0x1.8p23f;
  constexpr int kAtOnce = kStep < 4 * kLanes ? kStep : 4 * kLanes;
  Vec total = {};
  PS_UNROLL for (int at = 0; at < kStep; at += kAtOnce) {
    Vec parts[4] = {};
    PS_UNROLL for (int v = 0; v < kAtOnce / kLanes; ++v) {
      parts[v] = nan_as_zero(load(src + at + v * kLanes) * inverse) + kRounder - kRounder;
      total += parts[v];
    }
    const Ints bytes = to_bytes(parts[0], parts[1], parts[2], parts[3], 128) ^ int32_t(0x80808080);
    __builtin_memcpy(dst + at, &bytes, kAtOnce);
  }
  return total;
}

// Takes a step for each lane at a time, since one step alone is a long chain of latencies.
template <int kStep>
void quantize_steps(int block, int centre, const float* src, int64_t count, char* dst) {
  constexpr int kBytes = kSourceHeaderBytes + kStep;
  const float* next_block = src;
  Vec peak = {};
  for_each_vector(count, [&](int64_t first, int lanes) {
    const float* const values = src + first * kStep;
    char* const out = dst + first * kBytes;
    Vec partial[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      if (i < lanes && values + i * kStep == next_block) {
        peak = partial_peaks<kStep>(next_block, block);
        next_block += block;
      }
      partial[i] = peak;
    }
    const Vec peaks = reduce_each(partial, larger_magnitude), scales = peaks / 127.f;
    const Vec inverses = scales >= __FLT_MIN__ ? 127.f / peaks : Vec{};
    for (int i = 0; i < lanes; ++i) {
      partial[i] =
          round_step<kStep>(values + i * kStep, inverses[i], out + i * kBytes + kSourceHeaderBytes);
    }
    const Vec sums = reduce_each(partial, [](Vec a, Vec b) { return a + b; }), real = scales * sums;
    const Vec compensations = sums * float(centre);
    for (int i = 0; i < lanes; ++i) {
      write(out + i * kBytes + kScale, scales[i]);
      write(out + i * kBytes + kCompensation, int32_t(compensations[i]));
      write(out + i * kBytes + kSum, real[i]);
    }
  });
}

void quantize_blocks(const WeightBlocks& blocks, const float* src, int64_t count, char* dst) {
  const auto quantize = blocks.step == 32 ? quantize_steps<32> : quantize_steps<16>;
  quantize(blocks.source_block, kDotOffset - blocks.zero, src, count / blocks.step, dst);
}

}  // namespace

constexpr Int8BlockKernels PS_LEVEL::int8_blocks_kernels = {
    .gemm = {kTileRows, kNr, 0, 0, 0, gemm_blocks_int8},
    .quantize = quantize_blocks,
};

}  // namespace primserve::PS_ISA
