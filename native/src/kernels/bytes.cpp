// The one tile for products of bytes. It is compiled again for each extension with a dot product.
#include "kernels/integers.h"

namespace primserve::PS_ISA {
namespace {

constexpr int64_t kStepBytes = kTileCols * 4;

// Enough to cover the latency of L2. Skylake does not bring weights into L1 in time by itself.
constexpr int64_t kStepsAhead = 8;

template <int Rows, int Vectors>
struct Sums {
  template <class Body>
  PS_INLINE void each(Body body) {
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      PS_UNROLL for (int v = 0; v < Vectors; ++v) body(values[row][v], row, v);
    }
  }

  // Adds the products of the four bytes at `offset` and the step's weights that `mask` keeps.
  PS_INLINE void add(const uint8_t* const* a, int64_t offset, const int8_t* step, int32_t mask) {
    Ints weights[Vectors];
    PS_UNROLL for (int v = 0; v < Vectors; ++v) {
      weights[v] = load_ints(step + v * sizeof(Ints)) & mask;
    }
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      int32_t bytes;
      __builtin_memcpy(&bytes, a[row] + offset, 4);
      PS_UNROLL for (int v = 0; v < Vectors; ++v) {
        values[row][v] = Bits(dot(Ints(values[row][v]), bytes + Ints{}, weights[v]));
      }
    }
  }

  Bits values[Rows][Vectors];
};

PS_INLINE const uint8_t* row_of(const Strip& strip, int row) {
  return reinterpret_cast<const uint8_t*>(strip.a[row]);
}

// A bit for each step in which some row has a byte above 127. After a ReLU there are few.
class HighSteps {
 public:
  PS_INLINE explicit HighSteps(const Strip& strip) {
    if constexpr (!kDotSaturates) return;
    const int64_t steps = strip.depth < 64 * kWords ? strip.depth : 64 * kWords,
                  run = strip.groups.run;
    const uint8_t* a[kByteTileRows];
    PS_UNROLL for (int row = 0; row < kByteTileRows; ++row) {
      a[row] = row_of(strip, row < strip.rows ? row : 0);
    }
    uint64_t word = 0;
    for (int64_t first = 0; first < steps; first += run) {
      const int64_t offset = strip.groups.offsets[first];
      for_each_vector(steps - first < run ? steps - first : run, [&](int64_t at, int lanes) {
        Ints any = {};
        PS_UNROLL for (const uint8_t* row : a) any |= load_ints(row + offset + at * 4, lanes);
        const uint64_t step = first + at, bits = nonzero_lanes(any & int32_t(0x80808080));
        words_[step / 64] = word |= bits << step % 64;
        if (step % 64 + lanes >= 64) words_[step / 64 + 1] = word = bits >> 1 >> (63 - step % 64);
      });
    }
  }

  // Beyond the last word, all count as set.
  PS_INLINE uint64_t word(int64_t index) const {
    return index < kWords ? words_[index] : ~uint64_t{};
  }

 private:
  static constexpr int kWords = 64;
  uint64_t words_[kWords + 1];
};

// What the tiles of a strip share. Column `first` of the strip is column 0 of `out`.
struct Part {
  const Strip& strip;
  const HighSteps& high;
  Output out;
  int64_t first;
  int64_t cols;
  int64_t begin;  // of the steps that count
  int64_t end;
  // Each row's sums lack this many times the total of the weights.
  uint32_t excess[kByteTileRows];
};

// An instruction that adds pairs of products in 16 bits can overflow only in a step that has both a
// high byte and weights that the panel's notes flag. Those take two rounds, one for each of a pair.
template <int Rows, int Vectors>
PS_INLINE void add_panel(Sums<Rows, Vectors>& sums, const Part& part, const int8_t* panel,
                         uintptr_t ahead) {
  const Strip& strip = part.strip;
  const int64_t end = part.end, reach = strip.prefetch_step;
  const int32_t* const offsets = strip.groups.offsets;
  const int8_t* flags = panel + (strip.depth + 1) * kStepBytes;
  const uint8_t* a[Rows];
  PS_UNROLL for (int row = 0; row < Rows; ++row) a[row] = row_of(strip, row);
  // By pointers, since a count would take the register of one of the rows.
  const auto add_steps = [&](int64_t from, int64_t to, auto... masks) {
    const int8_t* weights = panel + from * kStepBytes;
    for (const int32_t* offset = offsets + from; offset != offsets + to;
         ++offset, weights += kStepBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += reach;
      PS_UNROLL for (int at = 0; kDotSaturates && at < kStepBytes; at += 64) {
        __builtin_prefetch(weights + kStepsAhead * kStepBytes + at);
      }
      (sums.add(a, *offset, weights, masks), ...);
    }
  };
  if constexpr (!kDotSaturates) return add_steps(part.begin, end, -1);
  const auto next = [&](int64_t step, bool is_risky) {
    for (; step < end; step = (step | 63) + 1) {
      const uint64_t word = uint64_t(step) / 64;
      uint64_t risky;
      __builtin_memcpy(&risky, flags + word * 8, 8);
      risky &= part.high.word(word);
      if (const uint64_t found = (is_risky ? risky : ~risky) >> (step & 63)) {
        step += __builtin_ctzll(found);
        break;
      }
    }
    return step < end ? step : end;
  };
  for (int64_t safe = part.begin; safe < end;) {
    const int64_t risky = next(safe, true);
    add_steps(safe, risky, -1);
    safe = next(risky, false);
    add_steps(risky, safe, 0x00ff00ff, ~0x00ff00ff);
  }
}

template <int Rows, int Vectors>
PS_INLINE void tile(const Part& part, int64_t left, int last_lanes) {
  const Strip& strip = part.strip;
  const Output& out = part.out;
  const int64_t offset = uint64_t(part.first + left) / kTileCols * strip.panel_stride;
  const auto* panel = reinterpret_cast<const int8_t*>(strip.b + offset);
  const Integers& integers = *out.epilogue->integers;
  Ints totals[Vectors], bias[Vectors] = {};
  PS_UNROLL for (int v = 0; v < Vectors; ++v) {
    totals[v] = load_ints(panel + strip.depth * kStepBytes + v * sizeof(Ints));
    if (integers.bias) {
      bias[v] = load_ints(integers.bias + out.col + left + v * kLanes,
                          v == Vectors - 1 ? last_lanes : kLanes);
    }
  }
  // The sums begin with the bias and the zero point's share. They wrap, as the instructions' do.
  Sums<Rows, Vectors> sums;
  const auto start = [&](int step) {
    sums.each([&](Bits& x, int row, int v) {
      x = Bits(totals[v]) * part.excess[row * step] + Bits(bias[v]);
    });
  };
  integers.zero_step ? start(1) : start(0);
  add_panel(sums, part, panel, strip.prefetch + offset * sizeof(float));
  Accumulators<Rows, Vectors> block{last_lanes};
  // A float would lose the last digits of sums that are wanted as they are.
  if (integers.stores_sums) {
    sums.each([&](Bits& x, int row, int v) { block.values[row][v] = Vec(x); });
    return block.write(out, 0, left);
  }
  sums.each([&](Bits& x, int row, int v) {
    block.values[row][v] = __builtin_convertvector(Ints(x), Vec);
  });
  finish_sums(block, out, left);
}

// The last panel, with no more vectors than its columns need.
template <int Rows, int Vectors = kTileVectors>
[[gnu::noinline]] void narrow_tile(const Part& part, int64_t left) {
  const int last_lanes = int(part.cols - left) - (Vectors - 1) * kLanes;
  if constexpr (Vectors > 1) {
    if (last_lanes <= 0) return narrow_tile<Rows, Vectors - 1>(part, left);
  }
  tile<Rows, Vectors>(part, left, last_lanes);
}

template <int Rows>
[[gnu::noinline]] void tiles(const Part& part) {
  int64_t left = 0;
  for (; left + kTileCols <= part.cols; left += kTileCols)
    tile<Rows, kTileVectors>(part, left, kLanes);
  if (left < part.cols) narrow_tile<Rows>(part, left);
}

template <int Rows = kByteTileRows>
PS_INLINE void dispatch(const Part& part) {
  if (part.strip.rows == Rows) return tiles<Rows>(part);
  if constexpr (Rows > 1) dispatch<Rows - 1>(part);
}

}  // namespace

#if defined(PS_DOT)
void multiply_bytes_by_dot(const Strip& strip) {
#else
void multiply_bytes(const Strip& strip) {
#endif
  const HighSteps high(strip);
  const Integers& integers = *strip.out.epilogue->integers;
  Part part{strip, high, {}, 0, 0, 0, strip.depth, {}};
  for (int row = 0; row < (integers.zero_step ? strip.rows : 1); ++row)
    part.excess[row] = kDotOffset - zero_of(integers, strip.out.row + row);
  // Padding adds nothing if the instruction takes it for 0.
  if (!part.excess[0]) part.begin = strip.groups.begin, part.end = strip.groups.end;
  with_room(strip.out, 0, strip.rows, strip.cols,
            [&](const Output& out, int64_t first, int64_t cols) {
              part.out = out, part.first = first, part.cols = cols;
              dispatch(part);
            });
}

}  // namespace primserve::PS_ISA
