// The one tile for products of bytes. It is compiled again for each extension with a dot product.
#include "kernels/integers.h"

namespace primserve::PS_ISA {
namespace {

constexpr int64_t kStepBytes = kTileCols * 4;

PS_INLINE Ints load_ints(const void* source, int lanes = kLanes) {
  return Ints(load(static_cast<const float*>(source), lanes));
}

// Integer sums wrap, as the instructions' do.
PS_INLINE Ints wrapping_sum(Ints a, Ints b) { return Ints(Bits(a) + Bits(b)); }

template <int Rows>
struct Sums {
  template <class Body>
  PS_INLINE void each(Body body) {
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      PS_UNROLL for (int v = 0; v < kTileVectors; ++v) body(values[row][v], row, v);
    }
  }

  // Adds the products of one step's four bytes, of those weights that `mask` keeps.
  PS_INLINE void add(const uint8_t* const* a, const int8_t* panel, int64_t step, int32_t mask) {
    Ints weights[kTileVectors];
    PS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      weights[v] = load_ints(panel + step * kStepBytes + v * sizeof(Ints)) & mask;
    }
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      int32_t bytes;
      __builtin_memcpy(&bytes, a[row] + step * 4, 4);
      PS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        values[row][v] = dot(values[row][v], bytes + Ints{}, weights[v]);
      }
    }
  }

  Ints values[Rows][kTileVectors] = {};
};

// A bit for each step, in words. Beyond the last word, all count as set.
struct HighSteps {
  static constexpr int kWords = 64;
  PS_INLINE uint64_t word(int64_t index) const {
    return index < kWords ? words[index] : ~uint64_t{};
  }
  uint64_t words[kWords];
};

// Finds the steps in which some row has a byte above 127. After a ReLU there are few.
PS_INLINE void find_high_steps(const Strip& strip, HighSteps& found) {
  for (int64_t first = 0; first < strip.depth && first < 64 * HighSteps::kWords; first += 64) {
    uint64_t word = 0;
    for_each_vector(strip.depth - first < 64 ? strip.depth - first : 64,
                    [&](int64_t at, int lanes) {
                      Ints any = {};
                      for (int row = 0; row < strip.rows; ++row)
                        any |= load_ints(strip.a[row] + first + at, lanes);
                      word |= uint64_t{nonzero_lanes(any & int32_t(0x80808080))} << at;
                    });
    found.words[first / 64] = word;
  }
}

// An instruction that adds pairs of products in 16 bits can overflow only in a step that has both a
// high byte and weights that the panel's notes flag. Those take two rounds, one for each of a pair.
template <int Rows>
PS_INLINE Sums<Rows> sum_panel(const Strip& strip, const HighSteps& high, const int8_t* panel,
                               uintptr_t ahead) {
  const int64_t steps = strip.depth, reach = strip.prefetch_step;
  const int8_t* flags = panel + (steps + 1) * kStepBytes;
  const uint8_t* a[Rows];
  PS_UNROLL for (int row = 0; row < Rows; ++row) a[row] =
      reinterpret_cast<const uint8_t*>(strip.a[row]);
  Sums<Rows> sums;
  const auto add = [&](int64_t step, int32_t mask) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    ahead += reach;
    sums.add(a, panel, step, mask);
  };
  const auto risky_steps = [&](int64_t word) {
    uint64_t flagged;
    __builtin_memcpy(&flagged, flags + word * 8, 8);
    return flagged & high.word(word);
  };
  uint64_t any_risk = 0;
  for (int64_t word = 0; kDotSaturates && word * 64 < steps; ++word) any_risk |= risky_steps(word);
  if (!any_risk) {
    for (int64_t step = 0; step < steps; ++step) add(step, -1);
    return sums;
  }
  for (int64_t first = 0; first < steps; first += 64) {
    const uint64_t all = steps - first < 64 ? (uint64_t{1} << (steps - first)) - 1 : ~uint64_t{};
    uint64_t risky = risky_steps(first / 64) & all;
    for (uint64_t safe = all & ~risky; safe; safe &= safe - 1)
      add(first + __builtin_ctzll(safe), -1);
    for (; risky; risky &= risky - 1) {
      add(first + __builtin_ctzll(risky), 0x00ff00ff);
      sums.add(a, panel, first + __builtin_ctzll(risky), ~0x00ff00ff);
    }
  }
  return sums;
}

// Computes the columns from `left` of the strip, which begin at `at` of `out`.
template <int Rows>
PS_INLINE void tile(const Strip& strip, const HighSteps& high, int64_t left, const Output& out,
                    int64_t at, int cols) {
  const int64_t offset = left / kTileCols * strip.panel_stride;
  const auto* panel = reinterpret_cast<const int8_t*>(strip.b + offset);
  Sums<Rows> sums = sum_panel<Rows>(strip, high, panel, strip.prefetch + offset * sizeof(float));
  const Integers& integers = *out.epilogue->integers;
  const auto lanes = [&](int v) { return cols > v * kLanes ? cols - v * kLanes : 0; };
  if (integers.zeros || integers.flip != kDotOffset) {
    sums.each([&](Ints& x, int row, int v) {
      const Ints totals = load_ints(panel + strip.depth * kStepBytes + v * sizeof(Ints));
      x = wrapping_sum(
          x, Ints(Bits(totals) * uint32_t(kDotOffset - zero_of(integers, out.row + row))));
    });
  }
  if (const int32_t* bias = integers.bias) {
    sums.each([&](Ints& x, int, int v) {
      if (lanes(v)) x = wrapping_sum(x, load_ints(bias + out.col + at + v * kLanes, lanes(v)));
    });
  }
  // A float would lose the last digits of sums that are wanted as they are.
  if (integers.stores_sums) {
    return sums.each([&](Ints& x, int row, int v) {
      if (lanes(v)) store(out.data + row * out.stride + at + v * kLanes, Vec(x), lanes(v));
    });
  }
  if (cols == kTileCols) {
    Accumulators<Rows, kTileVectors> floats{kLanes};
    sums.each(
        [&](Ints& x, int row, int v) { floats.values[row][v] = __builtin_convertvector(x, Vec); });
    dequantize(floats, out, 0, at);
    return floats.finish(out, 0, at);
  }
  sums.each([&](Ints& x, int row, int v) {
    if (!lanes(v)) return;
    Accumulators<1, 1> one{lanes(v) < kLanes ? lanes(v) : kLanes,
                           {{__builtin_convertvector(x, Vec)}}};
    dequantize(one, out, row, at + v * kLanes);
    one.finish(out, row, at + v * kLanes);
  });
}

template <int Rows>
[[gnu::noinline]] void tiles(const Strip& strip, const HighSteps& high, const Output& out,
                             int64_t first, int64_t cols) {
  for (int64_t at = 0; at < cols; at += kTileCols) {
    tile<Rows>(strip, high, first + at, out, at,
               int(cols - at < kTileCols ? cols - at : kTileCols));
  }
}

template <int Rows = kByteTileRows>
PS_INLINE void dispatch(const Strip& strip, const HighSteps& high, const Output& out, int64_t first,
                        int64_t cols) {
  if (strip.rows == Rows) return tiles<Rows>(strip, high, out, first, cols);
  if constexpr (Rows > 1) dispatch<Rows - 1>(strip, high, out, first, cols);
}

}  // namespace

#if defined(PS_DOT)
void multiply_bytes_by_dot(const Strip& strip) {
#else
void multiply_bytes(const Strip& strip) {
#endif
  HighSteps high{};
  if constexpr (kDotSaturates) find_high_steps(strip, high);
  through_floats(strip.out, 0, strip.rows, strip.cols,
                 [&](const Output& out, int64_t first, int64_t cols) {
                   dispatch(strip, high, out, first, cols);
                 });
}

}  // namespace primserve::PS_ISA
