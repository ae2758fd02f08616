// int8 times block-quantised weights, and the quantisation of the source by the same blocks. It is
// compiled again for each extension with a dot product. The codes are its unsigned operand.
//
// The weights stand still: one step of a panel is decoded into registers, and all the tile's rows
// pass it, with their f32 sums in L1. So decoding costs little from a few rows on, B is read once,
// and a row's arithmetic is the same in any tile.
#include "kernels/block_decoders.h"
#include "kernels/math.h"
#include "simd/int16.h"

namespace primserve::PS_ISA {
namespace {

// Decoding a step takes as long as one or two rows do.
constexpr int kTileRows = 32;
// The codes of so many vectors of columns take half the registers.
constexpr int kVectors = kVectorRegisters / 16;
// Several rows at a time hide the latency of a dot product.
constexpr int kRowsAtOnce = 4;
// In bytes. A tile's rows are more streams than the CPU follows, and long ones are not in L2.
constexpr int kSourcePrefetchDistance = 128;
// The bytes of a source that leaves room in L1 for the weights on their way.
constexpr int kSmallSource = 20 << 10;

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

// GCC drops a call that only prefetches, so whatever does so is always inlined.
PS_INLINE void prefetch_lines(uintptr_t first, int count) {
  PS_UNROLL for (int line = 0; line < count; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + 64 * line));
  }
}

PS_INLINE Ints splat_word(const char* source) { return read<int32_t>(source) + Ints{}; }

template <int Rows, class Body>
PS_INLINE void for_each_sum(Body body) {
  PS_UNROLL for (int row = 0; row < Rows; ++row) {
    PS_UNROLL for (int v = 0; v < kVectors; ++v) body(row, v);
  }
}

// One step of kVectors vectors of columns, decoded. `V` is always Ints: as a parameter, it lets
// instruction sets with a dot product lack the functions that stand in for one.
template <class Decoder, class V = Ints>
struct Step {
  static constexpr int kGroups = Decoder::kGroups, kSourceBytes = kSourceHeaderBytes + 4 * kGroups;
  // Without VNNI, products are added in 16 bits. Codes of 8 bits would not fit, so they are
  // centred, and their signs move to the source.
  static constexpr bool kMovesSigns = kDotSaturates && Decoder::kBits == 8;
  static constexpr int kLargestCode = kMovesSigns ? 128 : (1 << Decoder::kBits) - 1;
  static constexpr int kFitting = INT16_MAX / (2 * 127 * kLargestCode);
  static constexpr int kGroupsIn16Bits = kFitting < kGroups ? kFitting : kGroups;

  PS_INLINE Step(const Decoder* decoders, int step) {
    PS_UNROLL for (int v = 0; v < kVectors; ++v) {
      scales[v] = decoders[v].scale(step);
      offsets[v] = decoders[v].offset(step);
      PS_UNROLL for (int g = 0; g < kGroups; ++g) codes[v][g] = V(decoders[v].codes(step, g));
      if constexpr (kMovesSigns) move_signs(v);
    }
  }

  // For a negative w, w x = |w| ~x + |w|. So a row only flips bits, and its sum begins with the
  // magnitudes of the negative weights.
  PS_INLINE void move_signs(int v) {
    decltype(dot_pairs(V{}, V{})) negatives = {};
    PS_UNROLL for (int g = 0; g < kGroups; ++g) {
      const Int8s centred = Int8s(codes[v][g] ^ int32_t(0x80808080));
      flips[v][g] = V(centred < 0);
      codes[v][g] = V(centred < 0 ? -Uint8s(centred) : Uint8s(centred));
      negatives -= dot_pairs(codes[v][g], flips[v][g]);
    }
    starts[v] = add_pairs(negatives);
  }

  template <int Rows>
  PS_INLINE void add_dots(const char* const (&a)[Rows], V (&dots)[Rows][kVectors]) const {
    const auto values = [&](int row, int g) {
      return V(splat_word(a[row] + kSourceHeaderBytes + 4 * g));
    };
    if constexpr (!kDotSaturates) {
      PS_UNROLL for (int g = 0; g < kGroups; ++g) {
        for_each_sum<Rows>(
            [&](int row, int v) { dots[row][v] = dot(dots[row][v], codes[v][g], values(row, g)); });
      }
    } else {
      PS_UNROLL for (int first = 0; first < kGroups; first += kGroupsIn16Bits) {
        for_each_sum<Rows>([&](int row, int v) __attribute__((always_inline)) {
          const auto pairs_of = [&](int g) {
            const V x = values(row, g);
            return dot_pairs(codes[v][g], kMovesSigns ? x ^ flips[v][g] : x);
          };
          auto pairs = pairs_of(first);
          PS_UNROLL for (int g = first + 1; g < first + kGroupsIn16Bits; ++g) pairs += pairs_of(g);
          dots[row][v] += add_pairs(pairs);
        });
      }
    }
  }

  // The integer sums of some rows, and where their steps lie.
  template <int Rows>
  struct Dots {
    const char* a[Rows];
    V values[Rows][kVectors];
  };

  // The step lies `at` bytes into each row.
  template <int Rows>
  PS_INLINE Dots<Rows> multiply(const void* const* rows, int64_t at) const {
    Dots<Rows> dots;
    PS_UNROLL for (int i = 0; i < Rows; ++i) dots.a[i] = static_cast<const char*>(rows[i]) + at;
    for_each_sum<Rows>([&](int row, int v) {
      V& start = dots.values[row][v];
      if constexpr (kMovesSigns) {
        start = starts[v];
      } else {
        start = Decoder::kHasZero || kDotOffset ? splat_word(dots.a[row] + kCompensation) : V{};
      }
    });
    add_dots(dots.a, dots.values);
    return dots;
  }

  template <int Rows>
  PS_INLINE void accumulate(const Dots<Rows>& dots, PanelRow* sums, int first) const {
    for_each_sum<Rows>([&](int row, int v) {
      const auto header = [&](int at) { return splat(read<float>(dots.a[row] + at)); };
      Vec& sum = sums[row][first + v];
      sum = fma(as_floats(Bits(dots.values[row][v])) * scales[v], header(kScale),
                Decoder::kHasOffsets ? fma(header(kSum), offsets[v], sum) : sum);
    });
  }

  // Adds the products of the rows of A to their sums, from vector `first` of the panel on.
  PS_INLINE void add_to(PanelRow* sums, int first, const void* const* a, int rows,
                        int64_t at) const {
    if constexpr (kDotSaturates) {
      // A row's floats wait for the next row's integers, which hide their latency.
      Dots<1> dots = multiply<1>(a, at);
      for (int row = 1; row < rows; ++row) {
        const Dots<1> next = multiply<1>(a + row, at);
        accumulate(dots, sums + row - 1, first);
        dots = next;
      }
      accumulate(dots, sums + rows - 1, first);
    } else {
      int row = 0;
      for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce)
        accumulate(multiply<kRowsAtOnce>(a + row, at), sums + row, first);
      for (; row < rows; ++row) accumulate(multiply<1>(a + row, at), sums + row, first);
    }
  }

  V codes[kVectors][kGroups];
  V flips[kVectors][kGroups], starts[kVectors];  // if it moves signs
  Vec scales[kVectors], offsets[kVectors];
};

// Adds the products of a panel to the sums of the tile's rows.
template <class Decoder, bool kIsOneRow>
void add_panel(const TileArgs& args, const float* words, PanelRow* __restrict sums) {
  using Decoded = Step<Decoder>;
  // Enough for a step's codes and its share of the scales.
  constexpr int kLines =
      ((Decoder::kGroups * Decoder::kBits / 8 + 1) * kVectors * kLanes + 15) / 16;
  const void* const* const a = args.a;
  // Later panels find the source in L2.
  const int cold_rows = words == args.b ? args.rows : 0;
  const int rows = kIsOneRow ? 1 : args.rows, steps = Decoder::steps(args.blocks);
  const int64_t block_words = args.blocks.words * kNr,
                end = args.kc * steps * Decoded::kSourceBytes,
                step_bytes = args.blocks.words * int64_t{kVectors * sizeof(Vec)} / steps;
  for (int64_t block = 0; block < end;
       block += steps * Decoded::kSourceBytes, words += block_words) {
    uintptr_t ahead = uintptr_t(words) + kPrefetchDistance;
    for (int v = 0; v < kTileVectors; v += kVectors) {
      static_assert(kVectors <= 2);
      const Decoder decoders[] = {Decoder({words + v * kLanes}),
                                  Decoder({words + (v + kVectors - 1) * kLanes})};
      const auto add_step = [&](int index) __attribute__((always_inline)) {
        prefetch_lines(ahead + index * step_bytes, kLines);
        const int64_t at = block + index * Decoded::kSourceBytes;
        for (int row = 0; !kIsOneRow && v == 0 && row < cold_rows; ++row)
          prefetch_lines(uintptr_t(a[row]) + at + kSourcePrefetchDistance, 1);
        Decoded(decoders, index).add_to(sums, v, a, rows, at);
      };
      // For one row, decoding is most of the work, and constant shifts make it shorter.
      if constexpr (kIsOneRow && Decoder::kSteps) {
        PS_UNROLL for (int index = 0; index < Decoder::kSteps; ++index) add_step(index);
      } else {
        for (int index = 0; index < steps; ++index) add_step(index);
      }
      ahead += steps * step_bytes;
    }
  }
}

// With few rows a tile is short, and what it reads first is in memory or in another core's cache.
// Asked for all at once, that takes one round trip and not a dozen.
PS_INLINE void prefetch_start(const TileArgs& args) {
  const WeightBlocks& blocks = args.blocks;
  const int64_t bytes = args.kc * (blocks.size + blocks.size / blocks.step * kSourceHeaderBytes);
  if (args.rows * bytes <= kSmallSource) {
    for (int row = 0; row < args.rows; ++row)
      prefetch_lines(uintptr_t(args.a[row]), int(bytes / 64 + 1));
  }
  prefetch_lines(uintptr_t(args.b), kPrefetchDistance / 64);
}

PS_INLINE void prefetch_results(const Output& out, int row, int64_t left, int cols) {
  const Epilogue* const e = out.epilogue;
  for (int64_t col = left; col < left + cols; col += 16) {
    prefetch_lines(uintptr_t(out.data) + (row * out.stride + col) * sizeof(float), 1);
    if (!e || !e->addend) continue;
    const int64_t at = (out.row + row) * e->addend_stride + out.col + col;
    prefetch_lines(uintptr_t(e->addend) + at * sizeof(float), 1);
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
  prefetch_start(args);
  const auto add = with_decoder(args.blocks, [&]<class Decoder>(Tag<Decoder>) {
    return args.rows == 1 ? add_panel<Decoder, true> : add_panel<Decoder, false>;
  });
  const int width = args.blocks.gated ? kNr / 2 : kNr;
  const char* panel = static_cast<const char*>(args.b);
  for (int64_t left = 0; left < args.cols; left += width, panel += args.panel_stride) {
    const int64_t cols = args.cols - left < width ? args.cols - left : width;
    PanelRow sums[kTileRows];
    for (int row = 0; row < args.rows; ++row) {
      prefetch_results(args.out, row, left, width);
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
