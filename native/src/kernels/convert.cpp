// Rows of floats to and from integers, by a scale and a zero point.
#include "kernels/convert.h"

#include "kernels/math.h"
#include "kernels/quantization.h"
#include "simd/lookup.h"

namespace primserve::PS_ISA {
namespace {

// Fills a row of s8 or u8 with value(index, lanes) plus the zero point.
template <class Value>
PS_INLINE void fill_int8(const Conversion& how, uint8_t* dst, int64_t count, Value value) {
  const Int8Codec codec(how);
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    const auto part = [&](int index) { return value(i + index * kLanes, kLanes); };
    const Ints bytes = codec.bytes(part(0), part(1), part(2), part(3));
    __builtin_memcpy(dst + i, &bytes, sizeof bytes);
  }
  for_each_vector(count - i, [&](int64_t at, int lanes) {
    const Ints bytes = codec.bytes(value(i + at, lanes), Vec{}, Vec{}, Vec{});
    store_bytes(dst + i + at, bytes, lanes);
  });
}

template <class Scale>
PS_INLINE void to_scaled_integers(const Conversion& how, Scale scale, const float* src, void* dst,
                                  int64_t count) {
  const auto value = [=](int64_t i, int lanes) { return scale(load(src + i, lanes)); };
  if (how.type != ps_s32) {
    return fill_int8(how, static_cast<uint8_t*>(dst), count,
                     [=](int64_t i, int lanes) { return nan_as_zero(value(i, lanes)); });
  }
  for_each_vector(count, [=](int64_t i, int lanes) {
    const Vec x = value(i, lanes), inside = abs(x) < 0x1p31f ? round(x) : Vec{};
    const Ints whole = __builtin_convertvector(inside, Ints);
    const Ints saturated = x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : whole;
    store(static_cast<float*>(dst) + i, Vec(saturated), lanes);
  });
}

}  // namespace

void from_integers(const Conversion& how, const void* src, float* dst, int64_t count) {
  const auto map = [=, scale = how.scale](auto value) {
    for_each_vector(count,
                    [=](int64_t i, int lanes) { store(dst + i, value(i, lanes) * scale, lanes); });
  };
  if (how.type == ps_s32) {
    return map([=](int64_t i, int lanes) {
      return __builtin_convertvector(load_ints(static_cast<const int32_t*>(src) + i, lanes), Vec);
    });
  }
  map([src, codec = Int8Codec(how)](int64_t i, int lanes) {
    return codec.read(static_cast<const uint8_t*>(src) + i, lanes);
  });
}

void to_integers(const Conversion& how, const float* src, void* dst, int64_t count) {
  const float scale = how.scale, inverse = 1 / scale;
  if (how.rounds_down)
    return to_scaled_integers(how, [=](Vec x) { return floor(x / scale); }, src, dst, count);
  if (how.by_reciprocal)
    return to_scaled_integers(how, [=](Vec x) { return x * inverse; }, src, dst, count);
  to_scaled_integers(how, [=](Vec x) { return x / scale; }, src, dst, count);
}

void add_int8(const Conversion* how, const void* a, const void* b, void* dst, int64_t count) {
  const float first = how[1].scale / how[0].scale, second = how[2].scale / how[0].scale;
  const float offset = float(how[1].zero) * first + float(how[2].zero) * second;
  const auto read = [](const void* row, int64_t i, int lanes) {
    return __builtin_convertvector(load_bytes(static_cast<const uint8_t*>(row) + i, lanes), Vec);
  };
  fill_int8(how[0], static_cast<uint8_t*>(dst), count, [=](int64_t i, int lanes) {
    return read(a, i, lanes) * first + read(b, i, lanes) * second - offset;
  });
}

// As unsigned integers, negative floats come last, in the order of their magnitudes. As signed
// ones, positive floats do. Either way NaN is beyond infinity.
void find_range(const float* src, int64_t count, float* low, float* high) {
  Bits lowest = Bits(splat(-0.f));
  Ints highest = {};
  for_each_vector(count, [&](int64_t i, int lanes) {
    const Ints x = load_ints(src + i, lanes);
    lowest = Bits(x) > lowest ? Bits(x) : lowest;
    highest = x > highest ? x : highest;
  });
  *low = across_lanes(Vec(lowest), [](Vec a, Vec b) { return Bits(a) > Bits(b) ? a : b; })[0];
  *high = across_lanes(Vec(highest), [](Vec a, Vec b) { return Ints(a) > Ints(b) ? a : b; })[0];
}

void look_up_bytes(const uint8_t* table, const uint8_t* src, uint8_t* dst, int64_t count) {
  constexpr int kBytes = sizeof(Uint8s);
  int64_t i = 0;
  for (; kShufflesBytes && i + kBytes <= count; i += kBytes)
    store_bytes(dst + i, look_up(table, Uint8s(load_ints(src + i))), kBytes);
  for (; i < count; ++i) dst[i] = table[src[i]];
}

constexpr ConvertKernels convert_kernels = {
    .from_integers = from_integers,
    .to_integers = to_integers,
    .add_int8 = add_int8,
    .find_range = find_range,
    .look_up_bytes = look_up_bytes,
};

}  // namespace primserve::PS_ISA
