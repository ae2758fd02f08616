// The int8 GEMM micro-kernel. It is compiled again for each extension with a dot product.
//
// Without VNNI, products are first added in 16 bits. With any weights, that is right if their
// inputs sum to at most 256. The tiles take it for granted: the few places where it fails are
// listed beforehand, and their sums are corrected afterwards. Where there would be many, the tiles
// add fewer products in 16 bits, or none.
#include "kernels/gemm_int8.h"

#include "kernels/int8_epilogue.h"
#include "kernels/quantization.h"
#include "simd/int16.h"

namespace primserve::PS_ISA {
namespace {

constexpr int kKr = 4;
constexpr int64_t kGroupBytes = kNr * kKr;
constexpr int64_t kMaxGroups = kMaxInt8Depth / kKr;

// This many K groups cover the latency of L2. Skylake does not bring weights into L1 in time by
// itself.
constexpr int64_t kGroupsAhead = 8;

// How the products of a K group reach the 32-bit sums. With VNNI, it is always kOneGroup.
enum Method {
  kTwoGroups,  // four are added in 16 bits, which takes five instructions for two K groups
  kOneGroup,   // two are, which takes six
  kInt16,      // the bytes are widened first, which takes about eleven
};

constexpr Method kExact = kDotSaturates ? kInt16 : kOneGroup;

// The rows of A, as the tiles read them.
struct Strip {
  const void* const* rows;
  int count;
  KGroups groups;
  int offset;  // what has been subtracted from each value
};

// One panel of B, and what to prefetch while it is multiplied.
struct Panel {
  // Whether a pair of weights in a K group sums to more than 128, by the panel's overflow mask.
  PS_INLINE bool is_large(int64_t group) const { return mask()[group / 8] >> group % 8 & 1; }

  PS_INLINE bool has_large() const {
    uint64_t any = 0;
    for (int64_t word = 0; !any && word * 64 < kc; ++word)
      __builtin_memcpy(&any, mask() + word * 8, 8);
    return any;
  }

  PS_INLINE const int8_t* weight_sums() const { return weights + kc * kGroupBytes; }
  PS_INLINE const int8_t* mask() const { return weight_sums() + kGroupBytes; }

  const int8_t* weights;
  int64_t kc;
  int cols;
  uintptr_t ahead;
  int64_t prefetch_step;
};

PS_INLINE Panel panel_at(const TileArgs& args, int64_t left, int64_t prefetch_step = 0) {
  const int64_t offset = uint64_t(left) / kNr * args.panel_stride;
  return {static_cast<const int8_t*>(args.b) + offset, args.kc,
          args.cols - left < kNr ? int(args.cols - left) : kNr, args.prefetch + offset,
          prefetch_step};
}

using Sums = Bits[kTileVectors];

PS_INLINE Ints broadcast_group(const void* row, int64_t offset) {
  int32_t four;
  __builtin_memcpy(&four, static_cast<const uint8_t*>(row) + offset, kKr);
  return four + Ints{};
}

// As `dot`, with the values of A widened, and right for any of them.
PS_INLINE Bits exact_dot(Bits sums, Int16s even, Int16s odd, Ints weights) {
  return dot_int16(dot_int16(sums, even, even_s8(weights)), odd, odd_s8(weights));
}

// Adds one K group of a row, or two, times a vector of weights for each. `V` is always Ints: as a
// parameter, it lets instruction sets with a dot product lack the functions that stand in for one.
template <Method kMethod, class V>
PS_INLINE Bits add_products(Bits sums, const V* x, const V* weights) {
  if constexpr (kMethod == kTwoGroups) {
    const Uint16s pairs =
        Uint16s(dot_pairs(x[0], weights[0])) + Uint16s(dot_pairs(x[1], weights[1]));
    return dot_int16(sums, Int16s(pairs), Int16s{} + 1);
  }
  if (kMethod == kInt16) return exact_dot(sums, even_u8(*x), odd_u8(*x), *weights);
  return Bits(dot(Ints(sums), *x, *weights));
}

constexpr int groups_of(Method method) { return method == kTwoGroups ? 2 : 1; }

// Sums the rows from `top` in as many tiles of `Rows` as fit, and any others in a lower one.
template <Method kMethod, int Vectors, int Rows = kInt8Mr>
[[gnu::noinline]] void tiles(const Strip& a, const Panel& panel, int top, Sums* out) {
  const int32_t *const first = a.groups.offsets + a.groups.begin, *const last = a.groups.offsets +
                                                                                a.groups.end;
  constexpr int kGroups = groups_of(kMethod);
  const int64_t prefetch_step = panel.prefetch_step;
  uintptr_t ahead = panel.ahead;
  for (; top + Rows <= a.count; top += Rows) {
    const void* rows[Rows];
    PS_UNROLL for (int row = 0; row < Rows; ++row) rows[row] = a.rows[top + row];
    Bits sums[Rows][Vectors] = {};
    const int8_t* b = panel.weights + a.groups.begin * kGroupBytes;
    // The loop runs on pointers, since a counter would push a row out of its register.
    for (const int32_t* offset = first; offset != last;
         offset += kGroups, b += kGroups * kGroupBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += kGroups * prefetch_step;
      PS_UNROLL for (int at = 0; kDotSaturates && at < kGroups * kGroupBytes; at += 64) {
        __builtin_prefetch(b + kGroupsAhead * kGroupBytes + at);
      }
      Ints weights[Vectors][kGroups];
      PS_UNROLL for (int i = 0; i < Vectors * kGroups; ++i) {
        weights[i / kGroups][i % kGroups] =
            load_ints(b + i % kGroups * kGroupBytes + i / kGroups * sizeof(Ints));
      }
      PS_UNROLL for (int row = 0; row < Rows; ++row) {
        Ints x[kGroups];
        PS_UNROLL for (int i = 0; i < kGroups; ++i) x[i] =
            broadcast_group(rows[row], *offset + i * kKr);
        PS_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = add_products<kMethod>(sums[row][v], x, weights[v]);
        }
      }
    }
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      PS_UNROLL for (int v = 0; v < Vectors; ++v) out[top + row][v] = sums[row][v];
    }
  }
  if constexpr (Rows > 1) {
    if (top < a.count)
      tiles<kMethod, Vectors, Rows - 1>(a, {panel.weights, 0, 0, ahead, prefetch_step}, top, out);
  }
}

// The last panel takes no more vectors than its columns need.
template <Method kMethod, int Vectors = kTileVectors>
PS_INLINE void multiply(const Strip& a, const Panel& panel, Sums* out) {
  if constexpr (Vectors > 1) {
    if (panel.cols <= (Vectors - 1) * kLanes) return multiply<kMethod, Vectors - 1>(a, panel, out);
  }
  tiles<kMethod, Vectors>(a, panel, 0, out);
}

// The places in a strip whose inputs are too large for a method. After a ReLU there are few. There
// are also few around a larger zero point, once that is moved down in a copy of the strip.
class LargeInputs {
 public:
  // Returns false if there are too many to correct. Else `a` may become the copy.
  template <Method kMethod>
  PS_INLINE bool find(Strip& a, int64_t kc, int zero_point) {
    const int64_t run = a.groups.run;
    // A search of short runs would take longer than it could save.
    if (kc > kMaxGroups || run % groups_of(kMethod) || (run < 4 && run != kc)) return false;
    // Around this zero point, a value wraps about as seldom as a sum exceeds 256.
    const int shift = zero_point - (kMethod == kTwoGroups ? 44 : 76);
    if (shift <= 0 || kc > kMaxCopiedGroups || a.count * kc > kCopyGroups)
      return search<kMethod, false>(a, kc, 0);
    if (!search<kMethod, true>(a, kc, shift)) return false;
    for (int row = 0; row < a.count; ++row) copied_rows_[row] = copy_ + row * kc;
    a = {copied_rows_, a.count, {kAdjacent.offsets, kc, 0, kc}, shift};
    return true;
  }

  template <Method kMethod>
  PS_INLINE void correct(const Panel& panel, int shift, Sums* sums) const {
    constexpr int kGroups = groups_of(kMethod);
    for (const Found* each = found_; each != found_ + count_; ++each) {
      // A value that wrapped in the copy is wrong with any weights.
      if (kMethod == kOneGroup && !shift && !panel.is_large(each->group)) continue;
      PS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Bits sum = sums[each->row][v];
        Ints seen[kGroups], weights[kGroups];
        PS_UNROLL for (int i = 0; i < kGroups; ++i) {
          const Ints x = broadcast_group(each->values, i * kKr);
          seen[i] = Ints(Uint8s(x) - uint8_t(shift));
          weights[i] =
              load_ints(panel.weights + (each->group + i) * kGroupBytes + v * sizeof(Ints));
          sum = exact_dot(sum, even_u8(x) - int16_t(shift), odd_u8(x) - int16_t(shift), weights[i]);
        }
        sums[each->row][v] = sum - add_products<kMethod>(Bits{}, seen, weights);
      }
    }
  }

 private:
  static constexpr int kCapacity = 1024;
  // The copy stays in L1, or nearly.
  static constexpr int kCopyGroups = 8192, kMaxCopiedGroups = kCopyGroups / kMaxMr;

  static constexpr struct Adjacent {
    int32_t offsets[kMaxCopiedGroups];
  } kAdjacent = [] {
    Adjacent all = {};
    for (int group = 0; group < kMaxCopiedGroups; ++group) all.offsets[group] = group * kKr;
    return all;
  }();

  struct Found {
    const uint8_t* values;
    int row, group;
  };

  // A bit for each K group, or for the first of each two, that needs a correction. `y` is `x` less
  // the shift.
  template <Method kMethod, bool kIsShifted, class V>
  PS_INLINE static unsigned large_groups(V x, V y) {
    using Words = uint64_t __attribute__((vector_size(sizeof(Ints))));
    Int16s sums = Int16s(dot_pairs(y, V{} + 0x01010101));
    if (kIsShifted) sums |= Int16s(Uint16s(Uint8s(y) > Uint8s(x)) != 0) & 0x200;
    if (kMethod == kTwoGroups) sums += Int16s(Words(sums) >> 32);
    return nonzero_lanes(Ints(sums > 256)) & (kMethod == kTwoGroups ? 0x5555 : 0xffff);
  }

  template <Method kMethod, bool kCopies>
  [[gnu::noinline]] bool search(const Strip& a, int64_t kc, int shift) {
    // With more than one in this many K groups to correct, the next method is as quick.
    constexpr int kRarity = kMethod == kTwoGroups ? 32 : 6;
    const auto [offsets, run, begin, end] = a.groups;
    const int rows = a.count;
    int count = count_ = 0;
    for (int row = 0; row < rows; ++row) {
      // It gives up as soon as the first rows are far above that.
      const int64_t share = (2 * row + 2 < rows ? 2 * row + 2 : rows) * kc / kRarity + 1;
      const int limit = share < kCapacity ? int(share) : kCapacity;
      for (int64_t first = begin; first < end; first += run) {
        const uint8_t* values = static_cast<const uint8_t*>(a.rows[row]) + offsets[first];
        for_each_vector(run, [&](int64_t at, int lanes) {
          const Ints x = load_ints(values + at * kKr, lanes),
                     y = kCopies ? Ints(Uint8s(x) - uint8_t(shift)) : x;
          if (kCopies) __builtin_memcpy(copy_ + row * kc + first + at, &y, sizeof y);
          unsigned bits = large_groups<kMethod, kCopies>(x, y) & ((1u << lanes) - 1);
          for (; __builtin_expect(bits, 0) && count <= limit; bits &= bits - 1) {
            const int64_t group = at + __builtin_ctz(bits);
            found_[count++] = {values + group * kKr, row, int(first + group)};
          }
        });
      }
      if (count > limit) return false;
    }
    count_ = count;
    return true;
  }

  int count_ = 0;
  Found found_[kCapacity + 1];
  const void* copied_rows_[kMaxInt8Rows];
  alignas(Vec) int32_t copy_[kCopyGroups + kLanes];
};

template <Method kMethod>
[[gnu::noinline]] void run_panels(const TileArgs& args, const Strip& a, const LargeInputs* large) {
  const int tile_count = (args.rows + kInt8Mr - 1) / kInt8Mr;
  const int prefetch_step = (int(args.prefetch_step) + tile_count - 1) / tile_count;
  Int8Epilogue epilogue(args.out, args.rows, args.cols);
  Sums sums[kMaxInt8Rows];
  for (int64_t left = 0; left < args.cols; left += kNr) {
    const Panel panel = panel_at(args, left, prefetch_step);
    kMethod == kInt16 && !panel.has_large() ? multiply<kOneGroup>(a, panel, sums)
                                            : multiply<kMethod>(a, panel, sums);
    if (large) large->correct<kMethod>(panel, a.offset, sums);
    epilogue.finish({sums, panel.weight_sums(), a.offset}, left);
  }
}

// Takes the quickest method that suits the strip.
template <bool kSaturates = kDotSaturates>
PS_INLINE void run_strip(const TileArgs& args, Strip a, int zero_point) {
  if constexpr (kSaturates) {
    LargeInputs large;
    if (large.find<kTwoGroups>(a, args.kc, zero_point))
      return run_panels<kTwoGroups>(args, a, &large);
    bool has_large_weights = false;
    for (int64_t left = 0; left < args.cols && !has_large_weights; left += kNr)
      has_large_weights = panel_at(args, left).has_large();
    if (has_large_weights && large.find<kOneGroup>(a, args.kc, zero_point))
      return run_panels<kOneGroup>(args, a, &large);
  }
  run_panels<kExact>(args, a, nullptr);
}

// A sum this long could overflow 32 bits, so its parts are added in double.
[[gnu::noinline]] void long_gemm(const TileArgs& args, int row) {
  const QuantParams& quant = args.out.epilogue->quant;
  Output out = args.out;
  out.row += row;
  Int8Epilogue epilogue(out, 1, args.cols);
  for (int64_t left = 0; left < args.cols; left += kNr) {
    const Panel panel = panel_at(args, left);
    Doubles wide[kTileVectors] = {};
    for (int64_t begin = 0; begin < args.kc; begin += kMaxGroups) {
      const int64_t end = args.kc - begin < kMaxGroups ? args.kc : begin + kMaxGroups;
      Sums part;
      tiles<kExact, kTileVectors, 1>({args.a + row, 1, {args.k_groups.offsets, 0, begin, end}, 0},
                                     panel, 0, &part);
      for (int v = 0; v < kTileVectors; ++v)
        wide[v] += __builtin_convertvector(Ints(part[v]), Doubles);
    }
    Vec sums[kTileVectors];
    for_each_vector(panel.cols, [&](int64_t col, int lanes) {
      const Ints weight_sums = load_ints(panel.weight_sums() + col * sizeof(int32_t));
      const Ints bias = quant.bias ? load_ints(quant.bias + out.col + left + col, lanes) : Ints{};
      const Doubles sum = wide[col / kLanes] + __builtin_convertvector(bias, Doubles) +
                          __builtin_convertvector(weight_sums, Doubles) *
                              double(kDotOffset - zero_point_of(quant, out.row));
      sums[col / kLanes] = __builtin_convertvector(sum, Vec);
    });
    epilogue.finish({sums, nullptr, 0}, left);
  }
}

void gemm_int8(const TileArgs& args) {
  const QuantParams& quant = args.out.epilogue->quant;
  if (args.kc > kMaxGroups && !quant.stores_sums) {
    for (int row = 0; row < args.rows; ++row) long_gemm(args, row);
    return;
  }
  const int zero_point = zero_point_of(quant, args.out.row);
  Strip a{args.a, args.rows, args.k_groups, kDotOffset};
  // Padding holds the zero point, so it can be skipped only if that is 0 to the instruction.
  if (zero_point != kDotOffset) a.groups.begin = 0, a.groups.end = args.kc;
  run_strip(args, a, zero_point);
}

}  // namespace

constexpr Int8Kernels PS_LEVEL::int8_kernels = {
    .gemm = {kMaxMr / kInt8Mr * kInt8Mr, kNr, kKr, kKr, kKr, gemm_int8},
};

}  // namespace primserve::PS_ISA
