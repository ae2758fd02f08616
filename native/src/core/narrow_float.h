// The two floats of 16 bits. They are only stored: arithmetic is done in f32.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace primserve {

// The upper half of an f32.
struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    // Rounding to nearest even could carry a NaN over to infinity.
    bits = uint16_t(value == value ? (wide + 0x7fff + (wide >> 16 & 1)) >> 16 : wide >> 16 | 0x40);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// IEEE 754's binary16: five bits of exponent, and ten of fraction.
struct Float16 {
  Float16() = default;
  explicit Float16(float value) {
    const float size = std::abs(value);
    const auto wide = std::bit_cast<uint32_t>(size);
    const uint32_t magnitude = value != value    ? 0x7e00
                               : size >= 65520.f ? kInfinity
                               : size < kSmallest
                                   ? uint32_t(std::nearbyint(size / kStep))
                                   : (wide - kRebias + 0xfff + (wide >> 13 & 1)) >> 13;
    bits = uint16_t(magnitude | std::signbit(value) << 15);
  }
  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t rebias = magnitude >= kInfinity ? 2 * kRebias : kRebias;
    const float size = magnitude < 0x400 ? float(magnitude) * kStep
                                         : std::bit_cast<float>((magnitude << 13) + rebias);
    return bits >> 15 ? -size : size;
  }

  static constexpr uint32_t kInfinity = 0x7c00, kRebias = (127 - 15) << 23;
  // The smallest normal number, and the distance between those below it.
  static constexpr float kSmallest = 0x1p-14f, kStep = 0x1p-24f;

  uint16_t bits;
};

}  // namespace primserve
