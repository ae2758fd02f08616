// f32 times block-quantised weights. The sums are those of the f32 micro-kernel on the dequantised
// weights, bit for bit, so the driver may choose between the two by the number of rows.
#include "kernels/gemm_blocks.h"

#include "kernels/weight_blocks.h"

namespace primserve::PS_ISA {
namespace {

// Calls body(k, weights) in the order of K.
template <int kBits, int Vectors, class Body>
PS_INLINE void dequantize_panels(const TileArgs& args, int64_t left, Body body) {
  using Reader = BlockReader<kBits, Vectors>;
  constexpr int kCodesPerWord = 4 * Reader::kGroupsPerWord;
  Reader reader(args, left);
  const int64_t size = args.blocks.size, depth = args.kc * size;
  const bool has_offsets = args.blocks.has_offsets;
  for (int64_t k = 0; k < depth;) {
    Vec scales[Vectors], minimums[Vectors] = {};
    reader.read(scales);
    if (has_offsets) reader.read(minimums);
    PS_UNROLL for (int v = 0; v < Vectors; ++v) minimums[v] -= scales[v] * float(1 << (kBits - 1));
    for (const int64_t end = k + size; k < end; k += kCodesPerWord) {
      Vec words[Vectors];
      reader.read(words);
      PS_UNROLL for (int i = 0; i < kCodesPerWord; ++i) {
        Vec weights[Vectors];
        PS_UNROLL for (int v = 0; v < Vectors; ++v) {
          const Bits codes = Bits(words[v]) >> (i % 4 * 8 + i / 4 * kBits) & Reader::kLargestCode;
          weights[v] = fma(__builtin_convertvector(Ints(codes), Vec), scales[v], minimums[v]);
        }
        body(k + i, weights);
      }
    }
  }
}

template <int kBits, int Rows, int Vectors>
[[gnu::noinline]] void tile(const TileArgs& args, int64_t left) {
  auto sums = start_sums<Rows, Vectors>(args, left);
  const float* a[Rows];
  PS_UNROLL for (int row = 0; row < Rows; ++row) a[row] = static_cast<const float*>(args.a[row]);
  dequantize_panels<kBits, Vectors>(
      args, left, [&](int64_t k, const Vec* weights) __attribute__((always_inline)) {
        PS_UNROLL for (int row = 0; row < Rows; ++row) {
          const Vec x = splat(a[row][k]);
          PS_UNROLL for (int v = 0; v < Vectors; ++v) {
            sums.values[row][v] = fma(x, weights[v], sums.values[row][v]);
          }
        }
      });
  sums.finish(args.out, 0, left);
}

}  // namespace

void gemm_blocks(const TileArgs& args) {
  with_bits(args.blocks, [&]<int kBits>(Int<kBits>) {
    // One row needs four accumulators to hide the latency of an FMA.
    constexpr int kWide = 4 * kLanes;
    int64_t left = 0;
    for (; args.rows == 1 && left + kWide <= args.cols; left += kWide)
      tile<kBits, 1, 4>(args, left);
    with_rows<kMr>(args, [&]<int Rows>(Int<Rows>) {
      run_panels(args, left, tile<kBits, Rows, kTileVectors>);
    });
  });
}

void unpack_blocks(const TileArgs& args, float* panels) {
  with_bits(args.blocks, [&]<int kBits>(Int<kBits>) {
    for (int64_t left = 0; left < args.cols; left += kNr) {
      float* const panel = panels + left * args.kc * args.blocks.size;
      dequantize_panels<kBits, kTileVectors>(args, left, [=](int64_t k, const Vec* weights) {
        PS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          store(panel + k * kNr + v * kLanes, weights[v]);
        }
      });
    }
  });
}

constexpr BlockKernels blocks_kernels = {
    .gemm = {kMr, kNr, 0, 0, 0, gemm_blocks},
    .unpack = unpack_blocks,
};

}  // namespace primserve::PS_ISA
