// Attention of a tile of queries to a block of keys: two products with a softmax between them.
#include "kernels/attention.h"

#include "kernels/entries.h"
#include "kernels/math.h"

namespace primserve::PS_ISA {
namespace {

// The bits of a binary16.
using Half = uint16_t;

constexpr float kLowest = -__FLT_MAX__;
constexpr float kLargestHalf = 65504;

// An odd number of cache lines, so that the rows fall in different sets of the cache.
using Scores = float[kTileQueries][kBlockKeys + 16];

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int whole_vectors(int count) { return count / kLanes * kLanes; }

PS_INLINE Vec read(const float* source) { return load(source); }
PS_INLINE Vec read(const Half* source) { return load_float16(source); }

PS_INLINE void write(float* dst, Vec x, int lanes = kLanes) { store(dst, x, lanes); }

// An infinity in the cache would turn every later token into NaN, so large values saturate.
PS_INLINE void write(Half* dst, Vec x, int lanes = kLanes) {
  Half part[kLanes];
  store_float16(lanes == kLanes ? dst : part, clamp(x, -kLargestHalf, kLargestHalf));
  if (lanes < kLanes) __builtin_memcpy(dst, part, lanes * sizeof(Half));
}

// Writes four channels of a vector's worth of keys. The last of `count` keys stands in for others.
template <class T>
PS_INLINE void write_transposed(const float* keys, int64_t stride, int count, T* dst) {
  Ints rows[4];
  PS_UNROLL for (int i = 0; i < 4; ++i) {
    rows[i] = join_quads([&](int quad) {
      Quad channels;
      __builtin_memcpy(&channels, keys + least(4 * quad + i, count - 1) * stride, sizeof channels);
      return channels;
    });
  }
  const Ints a = zip_low(rows[0], rows[2]), b = zip_low(rows[1], rows[3]);
  const Ints c = zip_high(rows[0], rows[2]), d = zip_high(rows[1], rows[3]);
  const Ints columns[] = {zip_low(a, b), zip_high(a, b), zip_low(c, d), zip_high(c, d)};
  PS_UNROLL for (int i = 0; i < 4; ++i) write(dst + i * kPageTokens, Vec(columns[i]));
}

template <class T>
void write_tokens(PageFormat format, Tokens tokens, T* page, int slot) {
  for (int i = 0; i < tokens.count; ++i) {
    const float* src = tokens.values + i * tokens.value_stride;
    T* dst = page + (slot + i) * format.value_size;
    for_each_vector(format.value_size,
                    [=](int64_t at, int lanes) { write(dst + at, load(src + at, lanes), lanes); });
  }
  const int64_t size = format.key_size;
  for (int i = 0; i < tokens.count;) {
    const float* src = tokens.keys + i * tokens.key_stride;
    T* dst = page + kPageTokens * format.value_size + slot + i;
    if ((slot + i) % kLanes == 0 && size >= 4) {
      for (int64_t next = 0; next < size; next += 4) {
        const int64_t at = next + 4 <= size ? next : size - 4;
        write_transposed(src + at, tokens.key_stride, tokens.count - i, dst + at * kPageTokens);
      }
      i += kLanes;
      continue;
    }
    for_each_vector(size, [=](int64_t at, int lanes) {
      T converted[kLanes];
      write(converted, load(src + at, lanes));
      for (int lane = 0; lane < lanes; ++lane) dst[(at + lane) * kPageTokens] = converted[lane];
    });
    ++i;
  }
}

// The accumulators of either product. Each is a sum in the order of K, whatever the tile's shape.
template <class T, int Rows, int Vectors>
struct Tile {
  // Adds a(row) times the vector at b(v). The fewer of the two stay in registers.
  template <class A, class B>
  PS_INLINE void add(A a, B b) {
    Vec held[least(Rows, Vectors)];
    if constexpr (Rows < Vectors) {
      PS_UNROLL for (int row = 0; row < Rows; ++row) held[row] = splat(a(row));
      PS_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec x = read(b(v));
        PS_UNROLL for (int row = 0; row < Rows; ++row) {
          sums[row][v] = fma(held[row], x, sums[row][v]);
        }
      }
    } else {
      PS_UNROLL for (int v = 0; v < Vectors; ++v) held[v] = read(b(v));
      PS_UNROLL for (int row = 0; row < Rows; ++row) {
        const Vec x = splat(a(row));
        PS_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = fma(x, held[v], sums[row][v]);
      }
    }
  }

  // Starts to fetch the cache lines of the vectors at b(v).
  template <class B>
  PS_INLINE static void prefetch(B b) {
    constexpr int kVectorsPerLine = 64 / sizeof(T) / kLanes;
    PS_UNROLL for (int v = 0; v < Vectors; v += kVectorsPerLine) __builtin_prefetch(b(v), 0, 2);
  }

  Vec sums[Rows][Vectors] = {};
};

constexpr int tile_vectors(int rows) {
  return 4 * rows + least(rows, 4) < kVectorRegisters ? 4 : 2;
}

// Scores whole vectors of keys from `key` on. Those past the block's end may be anything.
template <class T, int Rows, int Vectors = tile_vectors(Rows)>
[[gnu::noinline]] void score(const AttentionSettings& settings, const KeyBlock& block,
                             const QueryTile& tile, Scores& scores, int key) {
  const int64_t size = settings.format.key_size, values = kPageTokens * settings.format.value_size;
  const bool prefetches = block.ahead_of_keys;
  for (; key + (Vectors - 1) * kLanes < tile.end; key += Vectors * kLanes) {
    const T *keys[Vectors], *ahead[Vectors];
    PS_UNROLL for (int v = 0; v < Vectors; ++v) {
      const unsigned at = key + v * kLanes, index = at / kPageTokens, slot = at % kPageTokens;
      keys[v] = static_cast<const T*>(block.pages[index]) + values + slot;
      ahead[v] = prefetches ? static_cast<const T*>(block.ahead_of_keys[index]) + slot : nullptr;
    }
    Tile<T, Rows, Vectors> products;
    for (int64_t k = 0; k < size; ++k) {
      if (prefetches) products.prefetch([&](int v) { return ahead[v] + k * kPageTokens; });
      products.add([&](int row) { return tile.queries[row][k]; },
                   [&](int v) { return keys[v] + k * kPageTokens; });
    }
    const Vec scale = splat(settings.scale);
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      PS_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(scores[row] + key + v * kLanes, products.sums[row][v] * scale);
      }
    }
  }
  if constexpr (Vectors > 1) {
    if (key < tile.end) score<T, Rows, Vectors / 2>(settings, block, tile, scores, key);
  }
}

// Adds the biases, and gives -infinity to the keys that a row does not see.
void mask(const AttentionSettings& settings, const KeyBlock& block, const QueryTile& tile,
          Scores& scores) {
  const int first = whole_vectors(tile.begin), end = tile.end;
  const Vec threshold = splat(settings.mask_threshold);
  for (int row = 0; row < tile.rows; ++row) {
    float* const x = scores[row];
    if (const float* const biases = tile.biases[row]) {
      for_each_vector(end - first, [=](int64_t at, int lanes) {
        const Vec bias = load(biases + first + at, lanes);
        store(x + first + at, bias <= threshold ? bias : load(x + first + at) + bias);
      });
    }
    for (int at = first; at < tile.begins[row]; at += kLanes) {
      const Ints is_early = keep_first(tile.begins[row] - at, Vec{}, 1) == 0.f;
      store(x + at, is_early ? splat(-kInfinity) : load(x + at));
    }
    for (int at = whole_vectors(tile.ends[row]); at < end; at += kLanes) {
      store(x + at, keep_first(tile.ends[row] - at, load(x + at), -kInfinity));
    }
    for (int key = tile.begin; block.live && key < end; ++key) {
      if (!block.live[key]) x[key] = -kInfinity;
    }
  }
}

// Turns the scores into e^(score - peak). A key always falls in the same lane, and one that is
// masked adds 0, so a row's sum does not depend on how many keys the other rows see.
template <int Rows>
[[gnu::noinline]] void exponentiate(const QueryTile& tile, Scores& scores, float* peaks,
                                    float* sums) {
  const int first = whole_vectors(tile.begin), end = tile.end;
  Vec peak[Rows], sum[Rows] = {};
  PS_UNROLL for (int row = 0; row < Rows; ++row) peak[row] = splat(kLowest);
  // This maximum drops a NaN, which reaches the sum all the same.
  for (int at = first; at < end; at += kLanes) {
    PS_UNROLL for (int row = 0; row < Rows; ++row) peak[row] =
        max(load(scores[row] + at), peak[row]);
  }
  PS_UNROLL for (int row = 0; row < Rows; ++row) {
    peak[row] = across_lanes(peak[row], [](Vec a, Vec b) { return max(a, b); });
    peaks[row] = peak[row][0];
  }
  for (int at = first; at < end; at += kLanes) {
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec weight = softmax_exp(load(scores[row] + at) - peak[row]);
      store(scores[row] + at, weight);
      sum[row] += weight;
    }
  }
  PS_UNROLL for (int row = 0; row < Rows; ++row) {
    sums[row] = across_lanes(sum[row], [](Vec a, Vec b) { return a + b; })[0];
  }
}

// Merges the state that a block gave into each row's own.
class Merger {
 public:
  // Updates the peaks and the sums.
  PS_INLINE Merger(int rows, bool hides_nan, const float* block_peaks, const float* block_sums,
                   float* peaks, float* sums) {
    for_each_vector(rows, [&](int64_t at, int lanes) {
      const Vec before = load(peaks + at, lanes), added = load(block_peaks + at, lanes);
      const Vec peak = max(before, added);
      const auto factor = [=](Vec x) { return x == peak ? splat(1) : softmax_exp(x - peak); };
      const Vec old = factor(before), fresh = factor(added);
      const Vec sum = load(sums + at, lanes) * old + load(block_sums + at, lanes) * fresh;
      store(peaks + at, peak, lanes);
      store(sums + at, sum, lanes);
      store(old_ + at, old);
      store(fresh_ + at, fresh);
      store(inverse_ + at, hides_nan ? (sum > 0.f ? 1.f / sum : Vec{}) : 1.f / sum);
    });
  }

  // Updates a vector of the weighted values. Adding 0 at the end gives every zero the same sign,
  // which blocks and keys that the row does not see may have changed.
  PS_INLINE void merge(int row, Vec x, float* dst, int lanes, bool continues, bool finishes) const {
    if (continues) x = fma(x, splat(fresh_[row]), load(dst, lanes) * old_[row]);
    store(dst, finishes ? fma(x, splat(inverse_[row]), Vec{}) : x, lanes);
  }

 private:
  static constexpr int kRoom = whole_vectors(kTileQueries + kLanes - 1);
  float old_[kRoom], fresh_[kRoom], inverse_[kRoom];
};

// Weighs the values' channels from `col` on.
template <class T, int Rows, int Vectors = tile_vectors(Rows)>
[[gnu::noinline]] void weigh(const AttentionSettings& settings, const KeyBlock& block,
                             const QueryTile& tile, const Scores& weights, const Merger& merger,
                             int64_t col) {
  const int64_t size = settings.format.value_size;
  const bool prefetches = block.ahead_of_values, continues = tile.continues,
             finishes = tile.finishes;
  for (; col + (Vectors - 1) * kLanes < size; col += Vectors * kLanes) {
    Tile<T, Rows, Vectors> products;
    for (int64_t key = tile.begin; key < tile.end;) {
      const int64_t index = key / kPageTokens, end = least((index + 1) * kPageTokens, tile.end);
      const T* const values = static_cast<const T*>(block.pages[index]);
      const T* const ahead =
          prefetches ? static_cast<const T*>(block.ahead_of_values[index]) : nullptr;
      for (int64_t at = key % kPageTokens * size + col; key < end; ++key, at += size) {
        if (prefetches) products.prefetch([&](int v) { return ahead + at + v * kLanes; });
        products.add([&](int row) { return weights[row][key]; },
                     [&](int v) { return values + at + v * kLanes; });
      }
    }
    const int64_t left = size - col - (Vectors - 1) * kLanes;
    const int last_lanes = left < kLanes ? int(left) : kLanes;
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      float* const dst = tile.dst[row] + col;
      PS_UNROLL for (int v = 0; v < Vectors; ++v) {
        merger.merge(row, products.sums[row][v], dst + v * kLanes,
                     v + 1 < Vectors ? kLanes : last_lanes, continues, finishes);
      }
    }
  }
  if constexpr (Vectors > 1) {
    if (col < size) weigh<T, Rows, Vectors / 2>(settings, block, tile, weights, merger, col);
  }
}

template <int Rows = kTileQueries>
void attend(const AttentionSettings& settings, const KeyBlock& block, const QueryTile& tile) {
  if constexpr (Rows > 1) {
    if (tile.rows < Rows) return attend<Rows - 1>(settings, block, tile);
  }
  const bool is_half = settings.format.type == ps_f16;
  alignas(64) Scores scores;
  float peaks[Rows], sums[Rows];
  (is_half ? score<Half, Rows> : score<float, Rows>)(settings, block, tile, scores,
                                                     whole_vectors(tile.begin));
  mask(settings, block, tile, scores);
  exponentiate<Rows>(tile, scores, peaks, sums);
  for (int row = 0; settings.hides_nan && row < Rows; ++row) {
    if (sums[row] != sums[row]) __builtin_memset(scores[row], 0, sizeof scores[row]);
  }
  const Merger merger(Rows, settings.hides_nan, peaks, sums, tile.peaks, tile.sums);
  (is_half ? weigh<Half, Rows> : weigh<float, Rows>)(settings, block, tile, scores, merger, 0);
}

void merge_blocks(const AttentionSettings& settings, const BlockStates& blocks, float* dst) {
  float peak = kLowest, sum = 0;
  for (int64_t block = 0; block < blocks.count; ++block) {
    const int64_t first = block * blocks.stride;
    const Merger merger(1, settings.hides_nan, blocks.peaks + first, blocks.sums + first, &peak,
                        &sum);
    for_each_vector(settings.format.value_size, [&](int64_t at, int lanes) {
      merger.merge(0, load(blocks.values + first + at, lanes), dst + at, lanes, block > 0,
                   block + 1 == blocks.count);
    });
  }
}

void write_page(const PageFormat& format, const Tokens& tokens, void* page, int slot) {
  format.type == ps_f16 ? write_tokens(format, tokens, static_cast<Half*>(page), slot)
                        : write_tokens(format, tokens, static_cast<float*>(page), slot);
}

// The products are rounded before they are added, as in the frameworks that train the models.
PS_INLINE void rotate_halves(int64_t pairs, const float* src, const float* cos, const float* sin,
                             float* dst) {
  for_each_vector(pairs, [=](int64_t at, int lanes) {
    const Vec c = load(cos + at, lanes), s = load(sin + at, lanes);
    const Vec x = load(src + at, lanes), y = load(src + pairs + at, lanes);
    store(dst + at, x * c - y * s, lanes);
    store(dst + pairs + at, y * c + x * s, lanes);
  });
}

PS_INLINE void rotate_neighbours(int64_t pairs, const float* src, const float* cos,
                                 const float* sin, float* dst) {
  for_each_vector(2 * pairs, [=](int64_t at, int lanes) {
    const Vec x = load(src + at, lanes);
    const Vec c = load(cos + at / 2, lanes / 2), s = load(sin + at / 2, lanes / 2);
    Vec partners = {}, cosines = {}, sines = {}, signs = {};
    PS_UNROLL for (int lane = 0; lane < kLanes; ++lane) partners[lane] = x[lane ^ 1];
    PS_UNROLL for (int lane = 0; lane < kLanes; ++lane) cosines[lane] = c[lane / 2];
    PS_UNROLL for (int lane = 0; lane < kLanes; ++lane) sines[lane] = s[lane / 2];
    PS_UNROLL for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane % 2 ? 1 : -1;
    store(dst + at, x * cosines + partners * (sines * signs), lanes);
  });
}

void rotate(const Rotation& rotation, int64_t rows, const float* src, const float* cos,
            const float* sin, float* dst) {
  const auto [size, pairs, interleaved, src_stride, angle_stride, dst_stride] = rotation;
  for (int64_t row = 0; row < rows; ++row) {
    const float *x = src + row * src_stride, *c = cos + row * angle_stride,
                *s = sin + row * angle_stride;
    float* y = dst + row * dst_stride;
    interleaved ? rotate_neighbours(pairs, x, c, s, y) : rotate_halves(pairs, x, c, s, y);
    if (size > 2 * pairs)
      __builtin_memmove(y + 2 * pairs, x + 2 * pairs, (size - 2 * pairs) * sizeof(float));
  }
}

}  // namespace

constexpr AttentionKernels attention_kernels = {
    .write_page = write_page,
    .attend = attend<>,
    .merge_blocks = merge_blocks,
    .rotate = rotate,
};

}  // namespace primserve::PS_ISA
