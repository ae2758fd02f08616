// Winograd's F(4x4, 3x3) in integers, on the points 0, +-1, +-2 and infinity. It is exact.
//
// With the filter transform's fractions left out, transformed inputs stay within 100 * 128 and
// weights within 49 * 128, so both fit 16 bits. The output transform puts the fractions back as
// multiples of 1/24, and so gives 576 times each sum, modulo 2^32. As 576 = 9 * 64 and 9 has an
// inverse, that tells any sum below 2^25, so it is applied after every 192 channels.
#include "kernels/winograd_int8.h"

#include "kernels/int8_epilogue.h"
#include "kernels/quantization.h"
#include "simd/int16.h"

namespace primserve::PS_ISA {
namespace {

constexpr int kSide = 6, kPlanes = kSide * kSide, kOutputs = 4;
constexpr uint32_t kInverseOf9 = 0x38e38e39;

// The K groups of four channels in a chunk, six planes of whose filters stay in L1. Each group
// becomes two pairs: its even channels, and its odd ones.
constexpr int kChunk = 16, kPairs = 2 * kChunk;
// The chunks between two output transforms.
constexpr int kChunksInSum = 3;
static_assert(kChunksInSum * kChunk * 4 * 9 * 128 * 128 < 1 << 25 && kChunk % kLanes == 0);

// The rows of a tile of products. No register is needed to widen them, as in the int8 GEMM.
constexpr int kRows = kVectorRegisters > 16 ? 16 / kTileVectors : 6;

// Both kinds of plane are an odd number of cache lines apart, or all would fall in one set.
PS_INLINE int64_t input_plane(int64_t tiles) { return tiles * kPairs + 16; }
PS_INLINE int64_t product_plane(int64_t tiles) { return tiles * kTileVectors + 64 / sizeof(Bits); }

using Weights = Int16s[kPairs][kTileVectors];
using PixelSums = Bits[kTileVectors];

// Each transform works along one axis: in(i) reads, and out(i, value) writes.
template <class In, class Out>
PS_INLINE void transform_input(In in, Out out) {
  const Int16s d1 = in(1), d2 = in(2), d3 = in(3), d4 = in(4);
  const Int16s even_1 = d4 - d2 * 4, odd_1 = d3 - d1 * 4, even_2 = d4 - d2, odd_2 = (d3 - d1) * 2;
  out(0, in(0) * 4 + even_1 - d2);
  out(1, even_1 + odd_1);
  out(2, even_1 - odd_1);
  out(3, even_2 + odd_2);
  out(4, even_2 - odd_2);
  out(5, in(5) - odd_2 * 2 - d3);
}

// A filter's polynomial at one of the points.
template <class In>
PS_INLINE Int16s filter_at(int point, In in) {
  if (point == 0 || point == 5) return in(point ? 2 : 0);
  const Int16s even = point < 3 ? in(0) + in(2) : in(0) + in(2) * 4;
  const Int16s odd = point < 3 ? in(1) : in(1) * 2;
  return point % 2 ? even + odd : even - odd;
}

template <class In, class Out>
PS_INLINE void transform_output(In in, Out out) {
  const Bits even_1 = (in(1) + in(2)) * 4, odd_1 = (in(1) - in(2)) * 4;
  const Bits even_2 = in(3) + in(4), odd_2 = in(3) - in(4);
  out(0, in(0) * 6 + even_2 - even_1);
  out(1, odd_2 * 2 - odd_1);
  out(2, even_2 * 4 - even_1);
  out(3, (in(5) * 3 + odd_2) * 8 - odd_1);
}

// Of one chunk of a tile's channels, less 128. A row of a plane has all even pairs, then all odd.
void transform_tile(const uint8_t* src, int64_t line_stride, int64_t pixel_stride, int groups,
                    int32_t* planes, int64_t plane) {
  for_each_vector(groups, [&](int64_t group, int lanes) {
    Int16s half[2][kSide][kSide];
    for (int x = 0; x < kSide; ++x) {
      Ints column[kSide];
      PS_UNROLL for (int y = 0; y < kSide; ++y) {
        column[y] = load_ints(src + y * line_stride + x * pixel_stride + group * 4, lanes);
      }
      transform_input([&](int y) { return even_u8(column[y]) - 128; },
                      [&](int y, Int16s value) { half[0][y][x] = value; });
      transform_input([&](int y) { return odd_u8(column[y]) - 128; },
                      [&](int y, Int16s value) { half[1][y][x] = value; });
    }
    for (int is_odd = 0; is_odd < 2; ++is_odd) {
      float* to = reinterpret_cast<float*>(planes + is_odd * groups + group);
      for (const auto& row : half[is_odd]) {
        transform_input([&](int x) { return row[x]; },
                        [&](int x, Int16s value) { store(to + x * plane, Vec(value), lanes); });
        to += kSide * plane;
      }
    }
  });
}

// Makes the six planes of one row, from nine taps that lie `tap_stride` apart.
template <int Row = 0>
PS_INLINE void transform_filters(const int8_t* taps, int64_t tap_stride, int groups, int row,
                                 Int16s* planes, int64_t plane) {
  if constexpr (Row + 1 < kSide) {
    if (row != Row) return transform_filters<Row + 1>(taps, tap_stride, groups, row, planes, plane);
  }
  const int64_t vectors = groups * kTileVectors;
  for (int64_t i = 0; i < vectors; ++i, taps += sizeof(Ints)) {
    Int16s along[2][3];
    PS_UNROLL for (int x = 0; x < 3; ++x) {
      const auto tap = [&](int y) { return load_ints(taps + (3 * y + x) * tap_stride); };
      along[0][x] = filter_at(Row, [&](int y) { return even_s8(tap(y)); });
      along[1][x] = filter_at(Row, [&](int y) { return odd_s8(tap(y)); });
    }
    PS_UNROLL for (int is_odd = 0; is_odd < 2; ++is_odd) {
      PS_UNROLL for (int col = 0; col < kSide; ++col) {
        planes[col * plane + is_odd * vectors + i] =
            filter_at(col, [&](int x) { return along[is_odd][x]; });
      }
    }
  }
}

// `rows` tiles of one plane times its weights. Inlined, GCC would copy the sums in every step.
template <bool kAccumulates, int Rows = kRows>
[[gnu::noinline]] void multiply(const int32_t* a, int rows, const Int16s* b, int pairs,
                                Bits* products) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<kAccumulates, Rows - 1>(a, rows, b, pairs, products);
  }
  Bits sums[Rows * kTileVectors];
  PS_UNROLL for (int i = 0; i < Rows * kTileVectors; ++i) {
    sums[i] = kAccumulates ? Bits(load_ints(products + i)) : Bits{};
  }
  const int32_t* const end = a + pairs;
  do {
    PS_UNROLL for (int i = 0; i < Rows * kTileVectors; ++i) {
      const Int16s x = Int16s(a[i / kTileVectors * kPairs] + Ints{});
      sums[i] = dot_int16(sums[i], x, b[i % kTileVectors]);
    }
    b += kTileVectors;
  } while (++a != end);
  PS_UNROLL for (int i = 0; i < Rows * kTileVectors; ++i) products[i] = sums[i];
}

// Adds a tile's sums over some channels to those over the channels before them.
void add_tile(const Bits* products, int64_t plane, bool is_first, PixelSums* sums, int64_t line) {
  for (int v = 0; v < kTileVectors; ++v) {
    Bits half[kOutputs][kSide];
    PS_UNROLL for (int x = 0; x < kSide; ++x) {
      transform_output([&](int y) { return products[(y * kSide + x) * plane + v]; },
                       [&](int y, Bits value) { half[y][x] = value; });
    }
    for (int y = 0; y < kOutputs; ++y) {
      transform_output([&](int x) { return half[y][x]; },
                       [&](int x, Bits value) {
                         const Bits sum = Bits(Ints(value * kInverseOf9) >> 6);
                         Bits& total = sums[y * line + x][v];
                         total = is_first ? sum : total + sum;
                       });
    }
  }
}

// Where the parts of the scratch memory begin, in bytes.
struct Layout {
  PS_INLINE Layout(int64_t tiles, int64_t groups)
      : chunks((groups + kChunk - 1) / kChunk),
        products(kSide * kWeightsPlane * sizeof(Int16s)),
        sums(products + kPlanes * product_plane(tiles) * sizeof(Bits)),
        inputs(sums + tiles * kOutputs * kOutputs * sizeof(PixelSums)),
        end(inputs + chunks * kPlanes * input_plane(tiles) * sizeof(int32_t)) {}

  static constexpr int64_t kWeightsPlane = (sizeof(Weights) + 64) / sizeof(Int16s);
  int64_t chunks, products, sums, inputs, end;
};

PS_INLINE int groups_in(const Int8WinogradBlock& block, int64_t chunk) {
  return block.groups - chunk * kChunk < kChunk ? int(block.groups - chunk * kChunk) : kChunk;
}

// All tiles by one chunk of one panel, whose products replace or add to those in the planes.
// Meanwhile it prefetches the nine taps at `ahead`.
[[gnu::noinline]] void multiply_planes(const int32_t* inputs, int tiles, const int8_t* taps,
                                       int64_t tap_stride, int groups, uintptr_t ahead,
                                       Int16s* weights, bool accumulates, Bits* products) {
  constexpr int64_t kQuarter = kChunk * kNr;
  const int parts = (tiles + kRows - 1) / kRows, least = tiles / parts, larger = tiles % parts;
  const auto tile = accumulates ? multiply<true> : multiply<false>;
  for (int plane = 0; plane < kPlanes; ++plane) {
    if (plane % kSide == 0)
      transform_filters(taps, tap_stride, groups, plane / kSide, weights, Layout::kWeightsPlane);
    const uintptr_t quarter = ahead + plane / 4 * tap_stride + plane % 4 * kQuarter;
    for (int64_t at = 0; at < kQuarter; at += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(quarter + at), 0, 2);
    const Int16s* b = weights + plane % kSide * Layout::kWeightsPlane;
    for (int part = 0, top = 0; part < parts; ++part) {
      const int rows = least + (part < larger);
      tile(inputs + top * kPairs, rows, b, 2 * groups, products + top * kTileVectors);
      top += rows;
    }
    inputs += input_plane(tiles), products += product_plane(tiles);
  }
}

// Tiles that lie side by side are finished together, a line of pixels at a time.
void finish_panel(const Int8WinogradBlock& block, int64_t left, const PixelSums* sums,
                  const int8_t* weight_sums) {
  const int64_t cols = block.cols - left < kNr ? block.cols - left : kNr;
  for (int first = 0, end; first < block.count; first = end) {
    const Int8WinogradTile& tile = block.tiles[first];
    int pixels = tile.cols;
    for (end = first + 1;
         end < block.count && pixels % kOutputs == 0 && pixels < kMaxInt8Rows &&
         block.tiles[end].row == tile.row + pixels && block.tiles[end].rows == tile.rows;
         ++end) {
      pixels += block.tiles[end].cols;
    }
    for (int y = 0; y < tile.rows; ++y) {
      const Output out{nullptr, 0, block.out.epilogue, tile.row + y * block.width,
                       block.out.col + left};
      Int8Epilogue(out, pixels, cols)
          .finish({sums + (y * block.count + first) * kOutputs, weight_sums, 128}, 0);
    }
  }
}

void run(const Int8WinogradBlock& block) {
  const int tiles = block.count;
  const Layout layout(tiles, block.groups);
  char* const scratch = static_cast<char*>(block.scratch);
  Bits* const products = reinterpret_cast<Bits*>(scratch + layout.products);
  // [rows of a tile][tiles][columns of a tile]
  PixelSums* const sums = reinterpret_cast<PixelSums*>(scratch + layout.sums);
  const auto inputs = [&](int64_t chunk) {
    return reinterpret_cast<int32_t*>(scratch + layout.inputs) +
           chunk * kPlanes * input_plane(tiles);
  };
  for (int tile = 0; tile < tiles; ++tile) {
    for (int64_t chunk = 0; chunk < layout.chunks; ++chunk) {
      transform_tile(block.tiles[tile].src + chunk * kChunk * 4, block.line_stride,
                     block.pixel_stride, groups_in(block, chunk), inputs(chunk) + tile * kPairs,
                     input_plane(tiles));
    }
  }
  const int64_t tap_stride = block.groups * kNr * 4;
  const int8_t* panel = block.panels;
  for (int64_t left = 0; left < block.cols; left += kNr, panel += block.panel_stride) {
    for (int64_t chunk = 0; chunk < layout.chunks; ++chunk) {
      const int64_t next =
          chunk + 1 < layout.chunks ? (chunk + 1) * kChunk * kNr * 4 : block.panel_stride;
      multiply_planes(inputs(chunk), tiles, panel + chunk * kChunk * kNr * 4, tap_stride,
                      groups_in(block, chunk), uintptr_t(panel) + next,
                      reinterpret_cast<Int16s*>(scratch), chunk % kChunksInSum > 0, products);
      if ((chunk + 1) % kChunksInSum && chunk + 1 < layout.chunks) continue;
      for (int tile = 0; tile < tiles; ++tile)
        add_tile(products + tile * kTileVectors, product_plane(tiles), chunk < kChunksInSum,
                 sums + tile * kOutputs, tiles * kOutputs);
    }
    finish_panel(block, left, sums, panel + 9 * tap_stride);
  }
}

int64_t scratch_size(int64_t tiles, int64_t groups) { return Layout(tiles, groups).end; }

}  // namespace

// A vector has half as many products as with bytes, but without VNNI takes two instructions for
// three. An instruction set with no such dot product takes several.
constexpr Int8WinogradKernels PS_LEVEL::int8_winograd_kernels = {run, scratch_size,
                                                                 !kHasInt16Dot   ? 8
                                                                 : kDotSaturates ? 4. / 3
                                                                                 : 2};

}  // namespace primserve::PS_ISA
