// Rows of floats to and from integers, by a scale and a zero point.
#include "kernels/integers.h"
#include "kernels/math.h"

namespace primserve::PS_ISA {

void from_integers(const Conversion& how, const void* src, float* dst, int64_t count) {
  const int flip = how.type == ps_s8 ? 128 : 0, zero = how.zero + flip;
  const float scale = how.scale;
  const auto map = [=](auto read) {
    for_each_vector(count, [=](int64_t i, int lanes) {
      store(dst + i, __builtin_convertvector(read(i, lanes), Vec) * scale, lanes);
    });
  };
  if (how.type == ps_s32) {
    return map([=](int64_t i, int lanes) {
      return Ints(load(static_cast<const float*>(src) + i, lanes));
    });
  }
  map([=](int64_t i, int lanes) {
    return (load_bytes(static_cast<const uint8_t*>(src) + i, lanes) ^ flip) - zero;
  });
}

namespace {

template <class Scale>
PS_INLINE void to_scaled_integers(const Conversion& how, Scale scale, const float* src, void* dst,
                                  int64_t count) {
  if (how.type == ps_s32) {
    return for_each_vector(count, [=](int64_t i, int lanes) {
      const Vec x = scale(load(src + i, lanes)), inside = abs(x) < 0x1p31f ? round(x) : Vec{};
      const Ints whole = __builtin_convertvector(inside, Ints);
      const Ints saturated = x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : whole;
      store(static_cast<float*>(dst) + i, Vec(saturated), lanes);
    });
  }
  const int flip = how.type == ps_s8 ? 128 : 0, zero = how.zero + flip;
  // Adding this rounds to nearest even, and leaves the integer in the lowest bits.
  const Vec magic = splat(0x1.8p23f), low = splat(float(-zero)), high = low + 255.f;
  const Ints offset = zero - Ints(magic);
  const auto convert = [=](Vec values) {
    const Vec x = scale(values);
    return Ints(min(high, max(low, x == x ? x : Vec{})) + magic) + offset;
  };
  uint8_t* const bytes = static_cast<uint8_t*>(dst);
  const int32_t flips = int32_t(flip * 0x01010101u);
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    const auto part = [&](int index) { return convert(load(src + i + index * kLanes)); };
    const Ints packed = pack_bytes(part(0), part(1), part(2), part(3)) ^ flips;
    __builtin_memcpy(bytes + i, &packed, sizeof packed);
  }
  for_each_vector(count - i, [=](int64_t at, int lanes) {
    const Ints part = convert(load(src + i + at, lanes)),
               packed = pack_bytes(part, part, part, part) ^ flips;
    __builtin_memcpy(bytes + i + at, &packed, lanes);
  });
}

}  // namespace

void to_integers(const Conversion& how, const float* src, void* dst, int64_t count) {
  const float scale = how.scale, inverse = 1 / scale;
  if (how.rounds_down)
    return to_scaled_integers(how, [=](Vec x) { return floor(x / scale); }, src, dst, count);
  if (how.by_reciprocal)
    return to_scaled_integers(how, [=](Vec x) { return x * inverse; }, src, dst, count);
  to_scaled_integers(how, [=](Vec x) { return x / scale; }, src, dst, count);
}

}  // namespace primserve::PS_ISA
