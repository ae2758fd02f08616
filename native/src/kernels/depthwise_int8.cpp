// int8 depthwise convolution. A lane has one channel, so to use a dot product, it is first given
// that channel's values from several rows of the window. All the windows of an output row share
// this work, and a 3x3 one is then three dot products.
#include "kernels/depthwise_int8.h"

#include "kernels/int8_epilogue.h"
#include "kernels/quantization.h"
#include "simd/int16.h"

namespace primserve::PS_ISA {
namespace {

// The rows in a lane: as bytes, or in 16 bits where the dot product of bytes could saturate.
constexpr int kDepth = kDotSaturates ? 2 : 4;
constexpr int kBits = 32 / kDepth;
constexpr int32_t kOnes = kDotSaturates ? 0x00010001 : 0x01010101;

// The dot products whose weights stay in registers along a row: those of a 3x3 window.
constexpr int kSweep = kDotSaturates ? 6 : 3;

struct Tap {
  Ints weights;
  int64_t offset;  // from the window's first vector of inputs
};

PS_INLINE int64_t layers_of(int64_t height) { return (height + kDepth - 1) / kDepth; }

PS_INLINE int64_t padded_taps(int64_t height, int64_t width) {
  return (layers_of(height) * width + kSweep - 1) / kSweep * kSweep;
}

PS_INLINE Ints add_products(Ints sums, Ints inputs, Ints weights) {
  return kDotSaturates ? dot_int16(sums, Int16s(inputs), Int16s(weights))
                       : dot(sums, inputs, weights);
}

// Lists the dot products of a window for one vector of channels, and returns its sums of weights.
PS_INLINE Ints prepare_taps(const Int8DepthwiseBlock& block, int64_t span, int64_t channel,
                            int lanes, Tap* taps, const Tap* end) {
  const uint8_t* all = reinterpret_cast<const uint8_t*>(block.weights) + channel;
  Ints total = {};
  for (int64_t top = 0; top < block.height; top += kDepth) {
    for (int64_t x = 0; x < block.width; ++x) {
      Bits lane = {};
      PS_UNROLL for (int i = 0; i < kDepth; ++i) {
        if (top + i == block.height) break;
        lane |= Bits(load_bytes(all + ((top + i) * block.width + x) * block.tap_stride, lanes))
                << i * kBits;
      }
      const Ints weights = kDotSaturates ? Ints(even_s8(Ints(lane))) : Ints(lane);
      total = add_products(total, Ints{} + int32_t(kOnes * uint32_t(1 + kDotOffset)), weights);
      *taps++ = {weights, top / kDepth * span + x * block.spacing};
    }
  }
  while (taps != end) *taps++ = {Ints{}, 0};
  return total;
}

// One pixel of each of `Count` rows, side by side in the lanes.
template <bool kIsSigned, int Count>
PS_INLINE Ints column_at(const uint8_t* const* rows, int64_t offset, int lanes) {
  Bits lane = {};
  PS_UNROLL for (int i = 0; i < Count; ++i) {
    lane |= Bits(load_bytes(rows[i] + offset, lanes)) << i * kBits;
  }
  return Ints(kIsSigned ? lane ^ kOnes * 128u : lane);
}

// Puts `count` rows of the source, at most kDepth, into the lanes of one row of vectors.
template <bool kIsSigned, int Count = kDepth>
PS_INLINE void interleave(const Int8DepthwiseBlock& block, const uint8_t* const* sources,
                          int64_t count, int64_t channel, int lanes, Ints* to) {
  if constexpr (Count > 1) {
    if (count < Count)
      return interleave<kIsSigned, Count - 1>(block, sources, count, channel, lanes, to);
  }
  const uint8_t* rows[Count];
  PS_UNROLL for (int i = 0; i < Count; ++i) rows[i] = sources[i];
  for (const Ints* end = to + block.inside; to != end; ++to, channel += block.pixel_stride)
    *to = column_at<kIsSigned, Count>(rows, channel, lanes);
}

// The usual 3x3 window slides through the registers, and needs no row of vectors.
template <bool kIsSigned, int Stride>
PS_INLINE void slide(const Int8DepthwiseBlock& block, const Tap* taps, Ints padding,
                     int64_t channel, int lanes, Ints* sums) {
  constexpr int kLayers = kSweep / 3;
  struct Column {
    Ints layers[kLayers];
  } weights[3];
  PS_UNROLL for (int i = 0; i < kSweep; ++i) weights[i % 3].layers[i / 3] = taps[i].weights;
  const auto add = [&](Ints sum, const Column& inputs, int x) {
    PS_UNROLL for (int i = 0; i < kLayers; ++i) sum =
        add_products(sum, inputs.layers[i], weights[x].layers[i]);
    return sum;
  };
  const uint64_t step = block.pixel_stride, inside = block.inside * step;
  for (const uint8_t* const* source = block.sources; source != block.sources + 3 * block.rows;
       source += 3) {
    const uint8_t* const rows[] = {source[0] + channel, source[1] + channel, source[2] + channel};
    uint64_t at = -block.before * step;
    const auto next = [&] {
      Column column;
      if (__builtin_expect(at < inside, 1)) {
        column.layers[0] = column_at < kIsSigned, kLayers == 1 ? 3 : 2 > (rows, at, lanes);
        if (kLayers > 1) column.layers[kLayers - 1] = column_at<kIsSigned, 1>(rows + 2, at, lanes);
      } else {
        PS_UNROLL for (Ints& layer : column.layers) layer = padding;
      }
      at += step;
      return column;
    };
    // The sums of the next window, and without a stride of the one after it, are already begun.
    Ints first = add(Ints{}, next(), 0), second = {};
    if constexpr (Stride == 1) {
      const Column column = next();
      first = add(first, column, 1), second = add(Ints{}, column, 0);
    }
    for (const Ints* end = sums + block.cols * kTileVectors; sums != end; sums += kTileVectors) {
      if constexpr (Stride == 2) first = add(first, next(), 1);
      const Column column = next();
      *sums = add(first, column, 2);
      if constexpr (Stride == 1) first = add(second, column, 1);
      (Stride == 1 ? second : first) = add(Ints{}, column, 0);
    }
  }
}

// Adds kSweep taps of each window in a row to its sums, which are kTileVectors apart.
template <bool kIsFirst>
PS_INLINE void sweep(const Tap* taps, const Ints* inputs, int64_t stride, int cols, Ints* sums) {
  Ints weights[kSweep];
  const Ints* from[kSweep];
  PS_UNROLL for (int i = 0; i < kSweep; ++i) {
    weights[i] = taps[i].weights;
    from[i] = inputs + taps[i].offset;
  }
  const Ints* const end = sums + cols * kTileVectors;
  for (int64_t at = 0; sums != end; sums += kTileVectors, at += stride) {
    Ints sum = kIsFirst ? Ints{} : *sums;
    PS_UNROLL for (int i = 0; i < kSweep; ++i) sum = add_products(sum, from[i][at], weights[i]);
    *sums = sum;
  }
}

// The sums of a block for one vector of channels. Returns the sums of their weights.
template <bool kIsWhole, bool kIsSigned>
[[gnu::noinline]] Ints sum_channels(const Int8DepthwiseBlock& given, int64_t channel, int lanes,
                                    Ints* sums) {
  // A copy, since a store of vectors might change the original, for all that the compiler knows.
  const Int8DepthwiseBlock block = given;
  if (kIsWhole) lanes = kLanes;
  const int64_t span = block.before + block.inside + block.after;
  Tap* const taps = static_cast<Tap*>(block.scratch);
  Tap* const end = taps + padded_taps(block.height, block.width);
  Ints* const inputs = reinterpret_cast<Ints*>(end);
  const Ints weight_sums = prepare_taps(block, span, channel, lanes, taps, end);
  const Ints padding =
      Ints{} + int32_t(kOnes * uint32_t(zero_point_of(block.out.epilogue->quant, 0)));
  if (block.height == 3 && block.width == 3 && block.spacing == 1 && block.stride <= 2 &&
      block.pixel_stride) {
    block.stride == 1 ? slide<kIsSigned, 1>(block, taps, padding, channel, lanes, sums)
                      : slide<kIsSigned, 2>(block, taps, padding, channel, lanes, sums);
    return weight_sums;
  }
  for (Ints* layer = inputs; layer != inputs + layers_of(block.height) * span; layer += span) {
    for (int64_t x = 0; x < block.before; ++x) layer[x] = padding;
    for (int64_t x = span - block.after; x < span; ++x) layer[x] = padding;
  }
  const uint8_t* const* sources = block.sources;
  for (int row = 0; row < block.rows; ++row, sources += block.height) {
    Ints* layer = inputs + block.before;
    for (int64_t top = 0; top < block.height; top += kDepth, layer += span)
      interleave<kIsSigned>(block, sources + top, block.height - top, channel, lanes, layer);
    sweep<true>(taps, inputs, block.stride, block.cols, sums);
    for (const Tap* rest = taps + kSweep; rest != end; rest += kSweep)
      sweep<false>(rest, inputs, block.stride, block.cols, sums);
    sums += block.cols * kTileVectors;
  }
  return weight_sums;
}

void run(const Int8DepthwiseBlock& block) {
  const QuantParams& quant = block.out.epilogue->quant;
  Int8Epilogue epilogue(block.out, block.rows * block.cols, block.channels);
  Ints sums[kMaxInt8Rows * kTileVectors], weight_sums[kTileVectors];
  const auto whole = quant.flip ? sum_channels<true, true> : sum_channels<true, false>;
  const auto part = quant.flip ? sum_channels<false, true> : sum_channels<false, false>;
  for (int64_t left = 0; left < block.channels; left += kNr) {
    for (int64_t v = 0, channel = left; v < kTileVectors && channel < block.channels;
         ++v, channel += kLanes) {
      const int64_t lanes = block.channels - channel;
      weight_sums[v] = (lanes >= kLanes ? whole : part)(block, channel, int(lanes), sums + v);
    }
    epilogue.finish({sums, weight_sums, kDotOffset}, left);
  }
}

int64_t scratch_size(int64_t height, int64_t width, int64_t span) {
  return padded_taps(height, width) * sizeof(Tap) + layers_of(height) * span * sizeof(Ints);
}

}  // namespace

constexpr Int8DepthwiseKernels PS_LEVEL::int8_depthwise_kernels = {run, scratch_size};

}  // namespace primserve::PS_ISA
