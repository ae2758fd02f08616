// int8 times block-quantised weights, and the quantisation of the source by the same blocks. It is
// compiled again for each extension with a dot product. The codes are its unsigned operand.
#include "kernels/gemm_blocks.h"
#include "kernels/weight_blocks.h"

namespace primserve::PS_ISA {
namespace {

// The K groups that one turn of the loop takes.
constexpr int kGroups = kBlockUnit / 4;

// Where three words lie before the s8 values of a block of the source: its f32 scale; the s32 that
// begins a dot product, and so centres the codes; and the f32 sum, which an offset multiplies.
constexpr int kScale = 0, kCompensation = 4, kSum = 8;
static_assert(kSum + 4 == kSourceHeaderBytes);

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

// Without VNNI, products are added in 16 bits. That holds kGroups pairs if the codes are nibbles.
// `V` is always Ints: as a parameter, it lets other instruction sets lack the functions for that.
template <int kBits, class V>
PS_INLINE V dot_groups(V sums, const V (&codes)[kGroups], const V (&values)[kGroups]) {
  if constexpr (!kDotSaturates) {
    PS_UNROLL for (int g = 0; g < kGroups; ++g) sums = dot(sums, codes[g], values[g]);
    return sums;
  } else if constexpr (kBits <= 4) {
    auto pairs = dot_pairs(codes[0], values[0]);
    PS_UNROLL for (int g = 1; g < kGroups; ++g) pairs += dot_pairs(codes[g], values[g]);
    return sums + add_pairs(pairs);
  } else {
    V low[kGroups], high[kGroups];
    PS_UNROLL for (int g = 0; g < kGroups; ++g) {
      low[g] = codes[g] & 0x0f0f0f0f, high[g] = codes[g] >> 4 & 0x0f0f0f0f;
    }
    return dot_groups<4>(sums, low, values) + dot_groups<4>(V{}, high, values) * 16;
  }
}

template <int kBits, int Rows>
[[gnu::noinline]] void tile(const TileArgs& args, int64_t left) {
  using Reader = BlockReader<kBits, kTileVectors>;
  auto sums = start_sums<Rows, kTileVectors>(args, left);
  Reader reader(args, left);
  const char* a[Rows];
  PS_UNROLL for (int row = 0; row < Rows; ++row) a[row] = static_cast<const char*>(args.a[row]);
  const int64_t block_bytes = kSourceHeaderBytes + args.blocks.size, end = args.kc * block_bytes;
  const bool has_offsets = args.blocks.has_offsets;
  for (int64_t block = 0; block < end; block += block_bytes) {
    Vec scales[kTileVectors], words[kTileVectors];
    reader.read(scales);
    if (has_offsets) {
      reader.read(words);
      sums.each([&](Vec& x, int row, int col, int) {
        x = fma(splat(read<float>(a[row] + block + kSum)), words[col / kLanes], x);
      });
    }
    Bits dots[Rows][kTileVectors];
    sums.each([&](Vec&, int row, int col, int) {
      dots[row][col / kLanes] = Bits(read<int32_t>(a[row] + block + kCompensation) + Ints{});
    });
    int64_t at = block + kSourceHeaderBytes;
    do {
      Ints codes[kTileVectors][kGroups];
      PS_UNROLL for (int g = 0; g < kGroups; ++g) {
        const int field = g % Reader::kGroupsPerWord;
        if (field == 0) reader.read(words);
        PS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          codes[v][g] = Ints(Bits(words[v]) >> field * kBits & Reader::kLargestCode * 0x01010101u);
        }
      }
      PS_UNROLL for (int row = 0; row < Rows; ++row) {
        Ints values[kGroups];
        PS_UNROLL for (int g = 0; g < kGroups; ++g) {
          values[g] = read<int32_t>(a[row] + at + 4 * g) + Ints{};
        }
        PS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          dots[row][v] = Bits(dot_groups<kBits>(Ints(dots[row][v]), codes[v], values));
        }
      }
    } while ((at += kBlockUnit) < block + block_bytes);
    sums.each([&](Vec& x, int row, int col, int) {
      const int v = col / kLanes;
      x = fma(__builtin_convertvector(Ints(dots[row][v]), Vec) * scales[v],
              splat(read<float>(a[row] + block + kScale)), x);
    });
  }
  sums.finish(args.out, 0, left);
}

void gemm_blocks_int8(const TileArgs& args) {
  with_bits(args, [&]<int kBits>(Int<kBits>) {
    with_rows<kInt8Mr>(args, [&]<int Rows>(Int<Rows>) { run_panels(args, 0, tile<kBits, Rows>); });
  });
}

// Compared as integers, NaN is the largest magnitude. It then spoils the row's results as it
// should.
PS_INLINE Vec larger_magnitude(Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); }

// Every other lane of a and then of b, from lane kFirst. A loop would not become one shuffle.
template <int kFirst, int... Lanes>
PS_INLINE Vec every_other(Vec a, Vec b) {
  if constexpr (sizeof...(Lanes) < kLanes) {
    return every_other<kFirst, Lanes..., kFirst + 2 * sizeof...(Lanes)>(a, b);
  } else {
    return Vec{(Lanes < kLanes ? a : b)[Lanes % kLanes]...};
  }
}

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

// Writes one block's s8 values. Returns partial sums of them.
PS_INLINE Vec round_block(const float* src, int size, float inverse, char* dst) {
  // Adding this and taking it away again rounds to nearest even.
  constexpr float kRounder = 0x1.8p23f;
  Vec total = {};
  for (int at = 0; at < size; at += kBlockUnit) {
    Vec parts[4] = {};
    PS_UNROLL for (int v = 0; v < kBlockUnit / kLanes; ++v) {
      parts[v] = nan_as_zero(load(src + at + v * kLanes) * inverse) + kRounder - kRounder;
      total += parts[v];
    }
    const Ints bytes = to_bytes(parts[0], parts[1], parts[2], parts[3], 128) ^ int32_t(0x80808080);
    __builtin_memcpy(dst + at, &bytes, kBlockUnit);
  }
  return total;
}

// Takes a block for each lane at a time, since one block alone is a long chain of latencies.
void quantize_blocks(const WeightBlocks& blocks, const float* src, int64_t count, char* dst) {
  const int size = blocks.size, centre = kDotOffset - (1 << (blocks.bits - 1));
  const int64_t bytes = kSourceHeaderBytes + size;
  for_each_vector(count, [&](int64_t first, int lanes) {
    const float* const values = src + first * size;
    char* const out = dst + first * bytes;
    Vec partial[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      Vec peak = {};
      for (int at = 0; i < lanes && at < size; at += kLanes)
        peak = larger_magnitude(peak, Vec(Ints(load(values + i * size + at)) & INT32_MAX));
      partial[i] = peak;
    }
    const Vec peaks = reduce_each(partial, larger_magnitude), scales = peaks / 127.f;
    const Vec inverses = scales >= __FLT_MIN__ ? 127.f / peaks : Vec{};
    for (int i = 0; i < lanes; ++i) {
      partial[i] =
          round_block(values + i * size, size, inverses[i], out + i * bytes + kSourceHeaderBytes);
    }
    const Vec sums = reduce_each(partial, [](Vec a, Vec b) { return a + b; });
    for (int i = 0; i < lanes; ++i) {
      write(out + i * bytes + kScale, scales[i]);
      write(out + i * bytes + kCompensation, centre * int32_t(sums[i]));
      write(out + i * bytes + kSum, scales[i] * sums[i]);
    }
  });
}

}  // namespace

constexpr Int8BlockKernels PS_LEVEL::int8_blocks_kernels = {
    .gemm = {kInt8Mr, kNr, 0, 0, 0, gemm_blocks_int8},
    .quantize = quantize_blocks,
};

}  // namespace primserve::PS_ISA
