// The int8 GEMM micro-kernel. It is compiled again for each extension with a dot product.
#include "kernels/gemm_int8.h"

#include "kernels/quantization.h"

namespace primserve::PS_ISA {
namespace {

constexpr int kKr = 4;
constexpr int64_t kGroupBytes = kNr * kKr;
constexpr int64_t kMaxGroups = kMaxInt8Depth / kKr;

// This many K groups cover the latency of L2. Skylake does not bring weights into L1 in time by
// itself.
constexpr int64_t kGroupsAhead = 8;

template <int Rows, int Vectors>
struct Sums {
  template <class Body>
  PS_INLINE void each(Body body) {
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      PS_UNROLL for (int v = 0; v < Vectors; ++v) body(values[row][v], row, v);
    }
  }

  // Multiplies the K group at `offset` of each row by those of its weights that `mask` keeps.
  PS_INLINE void add(const uint8_t* const* a, int64_t offset, const int8_t* b, int32_t mask) {
    Ints weights[Vectors];
    PS_UNROLL for (int v = 0; v < Vectors; ++v) {
      weights[v] = load_ints(b + v * sizeof(Ints)) & mask;
    }
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      int32_t values_of_a;
      __builtin_memcpy(&values_of_a, a[row] + offset, 4);
      PS_UNROLL for (int v = 0; v < Vectors; ++v) {
        values[row][v] = Bits(dot(Ints(values[row][v]), values_of_a + Ints{}, weights[v]));
      }
    }
  }

  Bits values[Rows][Vectors];
};

PS_INLINE const uint8_t* row_of(const TileArgs& args, int row) {
  return static_cast<const uint8_t*>(args.a[row]);
}

// A bit for each K group in which some row has a value above 127. After a ReLU there are few.
class HighGroups {
 public:
  PS_INLINE explicit HighGroups(const TileArgs& args) {
    if constexpr (!kDotSaturates) return;
    const int64_t groups = args.kc < 64 * kWords ? args.kc : 64 * kWords, run = args.k_groups.run;
    const uint8_t* a[kInt8Mr];
    PS_UNROLL for (int row = 0; row < kInt8Mr; ++row) {
      a[row] = row_of(args, row < args.rows ? row : 0);
    }
    uint64_t word = 0;
    for (int64_t first = 0; first < groups; first += run) {
      const int64_t offset = args.k_groups.offsets[first];
      for_each_vector(groups - first < run ? groups - first : run, [&](int64_t at, int lanes) {
        Ints any = {};
        PS_UNROLL for (const uint8_t* row : a) any |= load_ints(row + offset + at * 4, lanes);
        const uint64_t group = first + at, bits = nonzero_lanes(any & int32_t(0x80808080));
        words_[group / 64] = word |= bits << group % 64;
        if (group % 64 + lanes >= 64)
          words_[group / 64 + 1] = word = bits >> 1 >> (63 - group % 64);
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

// What the tiles of one call share. Column `first` of the call is column 0 of `out`.
struct Part {
  const TileArgs& args;
  const HighGroups& high;
  Output out;
  int64_t first;
  int64_t cols;
  int64_t begin;  // of the K groups to sum
  int64_t end;
  // Compensates for each row's zero point, once multiplied by a column's sum of weights.
  uint32_t compensation[kInt8Mr];
};

// Without VNNI, pairs of products are added in 16 bits. That can overflow only in a K group that
// has a value above 127 and is set in the panel's overflow mask. Such a group takes two passes, one
// for each weight of a pair.
template <int Rows, int Vectors>
PS_INLINE void add_panel(Sums<Rows, Vectors>& sums, const Part& part, const int8_t* panel,
                         uintptr_t ahead) {
  const TileArgs& args = part.args;
  const int64_t end = part.end, prefetch_step = args.prefetch_step;
  const int32_t* const offsets = args.k_groups.offsets;
  const int8_t* overflow_mask = panel + (args.kc + 1) * kGroupBytes;
  const uint8_t* a[Rows];
  PS_UNROLL for (int row = 0; row < Rows; ++row) a[row] = row_of(args, row);
  // The loop runs on pointers, since a counter would push a row out of its register.
  const auto add_groups = [&](int64_t from, int64_t to, auto... masks) {
    const int8_t* weights = panel + from * kGroupBytes;
    for (const int32_t* offset = offsets + from; offset != offsets + to;
         ++offset, weights += kGroupBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += prefetch_step;
      PS_UNROLL for (int at = 0; kDotSaturates && at < kGroupBytes; at += 64) {
        __builtin_prefetch(weights + kGroupsAhead * kGroupBytes + at);
      }
      (sums.add(a, *offset, weights, masks), ...);
    }
  };
  if constexpr (!kDotSaturates) return add_groups(part.begin, end, -1);
  const auto next = [&](int64_t group, bool is_risky) {
    for (; group < end; group = (group | 63) + 1) {
      const uint64_t word = uint64_t(group) / 64;
      uint64_t risky;
      __builtin_memcpy(&risky, overflow_mask + word * 8, 8);
      risky &= part.high.word(word);
      if (const uint64_t found = (is_risky ? risky : ~risky) >> (group & 63)) {
        group += __builtin_ctzll(found);
        break;
      }
    }
    return group < end ? group : end;
  };
  for (int64_t safe = part.begin; safe < end;) {
    const int64_t risky = next(safe, true);
    add_groups(safe, risky, -1);
    safe = next(risky, false);
    add_groups(risky, safe, 0x00ff00ff, ~0x00ff00ff);
  }
}

// A sum this long could overflow 32 bits, so its parts are added in double.
template <int Vectors>
PS_INLINE void long_sums(Vec (&results)[Vectors], Part part, const int8_t* panel,
                         const Ints* weight_sums, const Ints* bias) {
  Doubles wide[Vectors];
  for (int v = 0; v < Vectors; ++v) {
    wide[v] =
        __builtin_convertvector(weight_sums[v], Doubles) * double(int32_t(part.compensation[0])) +
        __builtin_convertvector(bias[v], Doubles);
  }
  for (const int64_t end = part.end; part.begin < end; part.begin = part.end) {
    part.end = end - part.begin < kMaxGroups ? end : part.begin + kMaxGroups;
    Sums<1, Vectors> sums = {};
    add_panel(sums, part, panel, uintptr_t(panel));
    sums.each([&](Bits& x, int, int v) { wide[v] += __builtin_convertvector(Ints(x), Doubles); });
  }
  for (int v = 0; v < Vectors; ++v) results[v] = __builtin_convertvector(wide[v], Vec);
}

template <int Rows, int Vectors, bool kIsLong = false>
PS_INLINE void tile(const Part& part, int64_t left, int last_lanes) {
  const TileArgs& args = part.args;
  const Output& out = part.out;
  const int64_t offset = uint64_t(part.first + left) / kNr * args.panel_stride;
  const int8_t* panel = static_cast<const int8_t*>(args.b) + offset;
  const QuantParams& quant = out.epilogue->quant;
  Ints weight_sums[Vectors], bias[Vectors] = {};
  PS_UNROLL for (int v = 0; v < Vectors; ++v) {
    weight_sums[v] = load_ints(panel + args.kc * kGroupBytes + v * sizeof(Ints));
    if (quant.bias) {
      bias[v] = load_ints(quant.bias + out.col + left + v * kLanes,
                          v == Vectors - 1 ? last_lanes : kLanes);
    }
  }
  Accumulators<Rows, Vectors> block{last_lanes};
  if constexpr (kIsLong) {
    long_sums(block.values[0], part, panel, weight_sums, bias);
    return finish_sums(block, out, left);
  }
  // The sums begin with the bias and the compensation. They may wrap on the way to a result that
  // fits.
  Sums<Rows, Vectors> sums;
  const auto start = [&](int stride) {
    sums.each([&](Bits& x, int row, int v) {
      x = Bits(weight_sums[v]) * part.compensation[row * stride] + Bits(bias[v]);
    });
  };
  quant.zero_point_stride ? start(1) : start(0);
  add_panel(sums, part, panel, args.prefetch + offset);
  // An s32 result is stored as it is, since a float would lose its last digits.
  if (quant.stores_sums) {
    sums.each([&](Bits& x, int row, int v) { block.values[row][v] = Vec(x); });
    return block.write(out, 0, left);
  }
  sums.each([&](Bits& x, int row, int v) {
    block.values[row][v] = __builtin_convertvector(Ints(x), Vec);
  });
  finish_sums(block, out, left);
}

// The last panel, with no more vectors than its columns need.
template <int Rows, bool kIsLong = false, int Vectors = kTileVectors>
[[gnu::noinline]] void narrow_tile(const Part& part, int64_t left) {
  const int last_lanes = int(part.cols - left) - (Vectors - 1) * kLanes;
  if constexpr (Vectors > 1) {
    if (last_lanes <= 0) return narrow_tile<Rows, kIsLong, Vectors - 1>(part, left);
  }
  tile<Rows, Vectors, kIsLong>(part, left, last_lanes);
}

template <int Rows>
[[gnu::noinline]] void tiles(const Part& part) {
  int64_t left = 0;
  for (; left + kNr <= part.cols; left += kNr) tile<Rows, kTileVectors>(part, left, kLanes);
  if (left < part.cols) narrow_tile<Rows>(part, left);
}

template <int Rows = kInt8Mr>
PS_INLINE void dispatch(const Part& part) {
  if (part.args.rows == Rows) return tiles<Rows>(part);
  if constexpr (Rows > 1) dispatch<Rows - 1>(part);
}

template <class Tiles>
PS_INLINE void run(const TileArgs& args, Tiles tiles) {
  const HighGroups high(args);
  const QuantParams& quant = args.out.epilogue->quant;
  Part part{args, high, {}, 0, 0, 0, args.kc, {}};
  for (int row = 0; row < (quant.zero_point_stride ? args.rows : 1); ++row)
    part.compensation[row] = kDotOffset - zero_point_of(quant, args.out.row + row);
  // Padding holds the zero point, so it can be skipped if that is 0 to the instruction.
  if (!part.compensation[0]) part.begin = args.k_groups.begin, part.end = args.k_groups.end;
  with_staging(args.out, 0, args.rows, args.cols,
               [&](const Output& out, int64_t first, int64_t cols) {
                 part.out = out, part.first = first, part.cols = cols;
                 tiles(part);
               });
}

void gemm_int8(const TileArgs& args) {
  if (args.kc <= kMaxGroups || args.out.epilogue->quant.stores_sums)
    return run(args, [](const Part& part) { dispatch(part); });
  TileArgs row = args;
  for (row.rows = 1; row.a != args.a + args.rows; ++row.a, ++row.out.row) {
    run(row, [](const Part& part) {
      for (int64_t left = 0; left < part.cols; left += kNr) narrow_tile<1, true>(part, left);
    });
  }
}

}  // namespace

constexpr Int8Kernels PS_LEVEL::int8_kernels = {
    .gemm = {kInt8Mr, kNr, kKr, kKr, kKr, gemm_int8},
};

}  // namespace primserve::PS_ISA
