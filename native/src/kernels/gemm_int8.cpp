// The int8 GEMM micro-kernel. It is compiled again for each extension with a dot product.
//
// Without VNNI, `dot` adds pairs of products in 16 bits, which is wrong only if the two inputs sum
// to more than 256 and the two weights to more than 128. The tiles ignore that. The few K groups
// with such inputs are listed beforehand, and their sums are corrected afterwards. Where there are
// many, the tiles multiply in 16 bits instead.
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

// Sums the rows from `top` in as many tiles of `Rows` as fit, and any others in a lower one.
template <bool kInInt16, int Vectors, int Rows = kInt8Mr>
[[gnu::noinline]] void tiles(const Strip& a, const Panel& panel, int top, Sums* out) {
  const int32_t *const first = a.groups.offsets + a.groups.begin, *const last = a.groups.offsets +
                                                                                a.groups.end;
  const int64_t prefetch_step = panel.prefetch_step;
  uintptr_t ahead = panel.ahead;
  for (; top + Rows <= a.count; top += Rows) {
    const void* rows[Rows];
    PS_UNROLL for (int row = 0; row < Rows; ++row) rows[row] = a.rows[top + row];
    Bits sums[Rows][Vectors] = {};
    const int8_t* b = panel.weights + a.groups.begin * kGroupBytes;
    // The loop runs on pointers, since a counter would push a row out of its register.
    for (const int32_t* offset = first; offset != last; ++offset, b += kGroupBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += prefetch_step;
      PS_UNROLL for (int at = 0; kDotSaturates && at < kGroupBytes; at += 64) {
        __builtin_prefetch(b + kGroupsAhead * kGroupBytes + at);
      }
      Ints weights[Vectors];
      PS_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load_ints(b + v * sizeof(Ints));
      PS_UNROLL for (int row = 0; row < Rows; ++row) {
        const Ints x = broadcast_group(rows[row], *offset);
        PS_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = kInInt16 ? exact_dot(sums[row][v], even_u8(x), odd_u8(x), weights[v])
                                  : Bits(dot(Ints(sums[row][v]), x, weights[v]));
        }
      }
    }
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      PS_UNROLL for (int v = 0; v < Vectors; ++v) out[top + row][v] = sums[row][v];
    }
  }
  if constexpr (Rows > 1) {
    if (top < a.count)
      tiles<kInInt16, Vectors, Rows - 1>(a, {panel.weights, 0, 0, ahead, prefetch_step}, top, out);
  }
}

// The last panel takes no more vectors than its columns need.
template <bool kInInt16, int Vectors = kTileVectors>
PS_INLINE void multiply(const Strip& a, const Panel& panel, Sums* out) {
  if constexpr (Vectors > 1) {
    if (panel.cols <= (Vectors - 1) * kLanes) return multiply<kInInt16, Vectors - 1>(a, panel, out);
  }
  tiles<kInInt16, Vectors>(a, panel, 0, out);
}

// The K groups of a strip whose inputs could make `dot` saturate. After a ReLU there are few. There
// are also few around a larger zero point, once that is moved down in a copy of the strip.
class LargeInputs {
 public:
  // Returns false if there are too many to correct. Else `a` may become the copy.
  PS_INLINE bool find(Strip& a, int64_t kc, int zero_point) {
    // A correction takes about as long as three K groups of a row, and 16 bits add half a group.
    const int64_t most = a.count * kc / 6;
    limit_ = most < kCapacity ? int(most) : kCapacity;
    // A search of runs this short takes longer than it could save.
    if (a.groups.run < 4 && a.groups.run != kc) return false;
    if (zero_point <= kBestZeroPoint || kc > kMaxCopiedGroups || a.count * kc > kCopyGroups)
      return search<false>(a, 0);
    const int shift = zero_point - kBestZeroPoint;
    if (!search<true>(a, shift)) return false;
    for (int row = 0; row < a.count; ++row) copied_rows_[row] = copy_ + row * kc;
    a = {copied_rows_, a.count, {kAdjacent.offsets, kc, 0, kc}, shift};
    return true;
  }

  PS_INLINE void correct(const Panel& panel, int shift, Sums* sums) const {
    for (const Found* each = found_; each != found_ + count_; ++each) {
      // A value that wrapped in the copy is wrong with any weights.
      if (!shift && !panel.is_large(each->group)) continue;
      const Ints x = each->values + Ints{}, seen = Ints(Uint8s(x) - uint8_t(shift));
      const Int16s even = even_u8(x) - int16_t(shift), odd = odd_u8(x) - int16_t(shift);
      PS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Ints weights =
            load_ints(panel.weights + each->group * kGroupBytes + v * sizeof(Ints));
        Bits& sum = sums[each->row][v];
        sum = exact_dot(sum - Bits(dot(Ints{}, seen, weights)), even, odd, weights);
      }
    }
  }

 private:
  // A value then wraps as seldom as a pair exceeds 256: at about 2.6 standard deviations, where
  // the range of a byte is 9.
  static constexpr int kBestZeroPoint = 76;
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
    int32_t values;
    uint16_t row, group;
  };

  template <bool kCopies>
  PS_INLINE bool search(const Strip& a, int shift) {
    const auto [offsets, run, begin, end] = a.groups;
    int count = 0;
    for (int row = 0; row < a.count; ++row) {
      for (int64_t first = begin; first < end; first += run) {
        const uint8_t* values = static_cast<const uint8_t*>(a.rows[row]) + offsets[first];
        for_each_vector(run, [&](int64_t at, int lanes) {
          const Uint8s x = Uint8s(load_ints(values + at * kKr, lanes)), y = x - uint8_t(shift);
          Ints large = Ints(even_u8(Ints(y)) + odd_u8(Ints(y)) > 256);
          if constexpr (kCopies) {
            __builtin_memcpy(copy_ + row * end + first + at, &y, sizeof y);
            large |= Ints(y > x);
          }
          unsigned bits = nonzero_lanes(large) & ((1u << lanes) - 1);
          for (; __builtin_expect(bits, 0) && count <= limit_; bits &= bits - 1) {
            const int64_t group = at + __builtin_ctz(bits);
            found_[count++] = {broadcast_group(values, group * kKr)[0], uint16_t(row),
                               uint16_t(first + group)};
          }
        });
      }
      if (count > limit_) return false;
    }
    count_ = count;
    return true;
  }

  int count_ = 0, limit_;
  Found found_[kCapacity + 1];
  const void* copied_rows_[kMaxInt8Rows];
  alignas(Vec) int32_t copy_[kCopyGroups + kLanes];
};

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
      tiles<kDotSaturates, kTileVectors, 1>(
          {args.a + row, 1, {args.k_groups.offsets, 0, begin, end}, 0}, panel, 0, &part);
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
  LargeInputs large;
  bool corrects = true;
  for (int64_t left = 0; kDotSaturates && left < args.cols; left += kNr) {
    if (!panel_at(args, left).has_large()) continue;
    corrects = args.kc <= kMaxGroups && large.find(a, args.kc, zero_point);
    break;
  }
  const int tile_count = (args.rows + kInt8Mr - 1) / kInt8Mr;
  const int prefetch_step = (int(args.prefetch_step) + tile_count - 1) / tile_count;
  Int8Epilogue epilogue(args.out, args.rows, args.cols);
  Sums sums[kMaxInt8Rows];
  for (int64_t left = 0; left < args.cols; left += kNr) {
    const Panel panel = panel_at(args, left, prefetch_step);
    if (!corrects && panel.has_large()) {
      multiply<kDotSaturates>(a, panel, sums);
    } else {
      multiply<false>(a, panel, sums);
      if (kDotSaturates) large.correct(panel, a.offset, sums);
    }
    epilogue.finish({sums, panel.weight_sums(), a.offset}, left);
  }
}

}  // namespace

constexpr Int8Kernels PS_LEVEL::int8_kernels = {
    .gemm = {kMaxMr / kInt8Mr * kInt8Mr, kNr, kKr, kKr, kKr, gemm_int8},
};

}  // namespace primserve::PS_ISA
