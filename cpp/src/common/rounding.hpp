#pragma once

#include <cmath>

#include "common/element.hpp"
#include "common/random.hpp"

// Stochastic rounding: up with a probability in proportion to the distance from the value below. On
// average it is exact, so updates too small to change a 16-bit weight still add up.

namespace wholestore {

WHOLESTORE_HD inline BFloat16 round_randomly(BFloat16, float value, uint32_t noise) {
  const uint32_t rounded = (bits_as<uint32_t>(value) + (noise >> 16)) >> 16;
  return {static_cast<uint16_t>(value != value ? 0x7fc0 : rounded)};
}

WHOLESTORE_HD inline Half round_randomly(Half, float value, uint32_t noise) {
  // Among normal halves, dropping a float's last 13 bits rounds toward zero.
  const float normal = bits_as<float>((bits_as<uint32_t>(value) + (noise >> 19)) & ~0x1fffu);
  // Subnormal halves are the multiples of 2^-24.
  const bool is_small = fabsf(value) < 0x1p-14f;
  const float steps = (is_small ? fabsf(value) : 0) * 0x1p24f;
  const float raised = steps + static_cast<float>(static_cast<int32_t>(noise >> 19)) * 0x1p-13f;
  const float small = copysignf(static_cast<float>(static_cast<int32_t>(raised)) * 0x1p-24f, value);
  return from_float<Half>(is_small ? small : value != value ? value : normal);
}

template <class Weight>
WHOLESTORE_HD inline Weight moved_by(Weight weight, float change, uint64_t row_key,
                                     uint32_t column) {
  if constexpr (std::is_floating_point_v<Weight>) {
    return weight + change;
  } else {
    return round_randomly(Weight{}, to_float(weight) + change, column_bits(row_key, column));
  }
}

}  // namespace wholestore
