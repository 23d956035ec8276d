#pragma once

#include <cstdint>

#include "wholestore/portability.hpp"

namespace wholestore {

WHOLESTORE_HD inline uint32_t multiply_high(uint32_t a, uint32_t b) {
  return static_cast<uint32_t>((uint64_t{a} * b) >> 32);
}

WHOLESTORE_HD inline uint64_t multiply_high(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return static_cast<uint64_t>((static_cast<unsigned __int128>(a) * b) >> 64);
#endif
}

/// Exact division by a fixed divisor, at the cost of two multiplications.
template <class Unsigned>
struct Divider {
  Unsigned divisor = 0;
  Unsigned reciprocal = 0;

  Divider() = default;
  explicit Divider(Unsigned by) : divisor(by), reciprocal(~Unsigned{0} / by) {}

  WHOLESTORE_HD Unsigned quotient(Unsigned dividend) const {
    // The reciprocal is rounded down, so the estimate is at most one too small.
    const Unsigned estimate = multiply_high(dividend, reciprocal);
    return estimate + (dividend - estimate * divisor >= divisor);
  }
};

}  // namespace wholestore
