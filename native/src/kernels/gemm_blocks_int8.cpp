// int8 times block-quantised weights, and the quantisation of the source by the same blocks. It is
// compiled again for each extension with a dot product. The codes are its unsigned operand.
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

void quantize_blocks(const ps_weight_blocks_t& blocks, const float* src, int64_t count, char* dst) {
  constexpr int kVectors = kBlockUnit / kLanes;
  // Adding this and taking it away again rounds to nearest even.
  constexpr float kRounder = 0x1.8p23f;
  const Int8Codec codec(128, 128);
  const int size = blocks.size, centre = kDotOffset - (1 << (blocks.bits - 1));
  for (; count > 0; --count, src += size, dst += kSourceHeaderBytes + size) {
    Vec peak = {}, total = {};
    for (int at = 0; at < size; at += kLanes)
      peak = larger_magnitude(peak, Vec(Ints(load(src + at)) & INT32_MAX));
    peak = across_lanes(peak, larger_magnitude);
    const float scale = peak[0] / 127, inverse = scale > 0 ? 127 / peak[0] : 0;
    for (int at = 0; at < size; at += kBlockUnit) {
      Vec parts[4] = {};
      PS_UNROLL for (int v = 0; v < kVectors; ++v) {
        parts[v] = nan_as_zero(load(src + at + v * kLanes) * inverse) + kRounder - kRounder;
        total += parts[v];
      }
      const Ints bytes = codec.bytes(parts[0], parts[1], parts[2], parts[3]);
      __builtin_memcpy(dst + kSourceHeaderBytes + at, &bytes, kBlockUnit);
    }
    const float sum = across_lanes(total, [](Vec a, Vec b) { return a + b; })[0];
    write(dst + kScale, scale);
    write(dst + kCompensation, centre * int32_t(sum));
    write(dst + kSum, scale * sum);
  }
}

}  // namespace

void PS_INSTALL_BLOCKS(Kernels& table) {
  table.gemm_blocks_int8 = {kInt8Mr, kNr, 0, 0, 0, gemm_blocks_int8};
  table.quantize_blocks = quantize_blocks;
}

}  // namespace primserve::PS_ISA
