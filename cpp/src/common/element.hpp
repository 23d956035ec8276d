#pragma once

#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "common/error.hpp"
#include "wholestore/table_view.hpp"

namespace wholestore {

template <class To, class From>
WHOLESTORE_HD inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct Boolean {
  uint8_t bits;
};

WHOLESTORE_HD inline float to_float(float value) { return value; }

WHOLESTORE_HD inline float to_float(double value) { return static_cast<float>(value); }

WHOLESTORE_HD inline float to_float(BFloat16 value) {
  return bits_as<float>(uint32_t{value.bits} << 16);
}

WHOLESTORE_HD inline float to_float(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16;
  const uint32_t rest = value.bits & 0x7fffu;
  const uint32_t special = (rest << 13) | 0x7f800000u;
  const uint32_t normal = (rest << 13) + ((127 - 15) << 23);
  const uint32_t subnormal = bits_as<uint32_t>(static_cast<float>(rest) * 0x1p-24f);
  return bits_as<float>(sign | (rest >= 0x7c00 ? special : rest >= 0x400 ? normal : subnormal));
#endif
}

// Rounds to the nearest value, and ties to even, as torch does.
template <class To>
WHOLESTORE_HD inline To from_float(float value) {
  return value;
}

template <>
WHOLESTORE_HD inline BFloat16 from_float<BFloat16>(float value) {
  const uint32_t bits = bits_as<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return {static_cast<uint16_t>(value != value ? 0x7fc0 : rounded)};
}

template <>
WHOLESTORE_HD inline Half from_float<Half>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t sign = (bits_as<uint32_t>(value) >> 16) & 0x8000;
  const uint32_t rest = bits_as<uint32_t>(value) & 0x7fffffff;
  const uint32_t rebased = rest - ((127 - 15) << 23);
  const uint32_t normal = (rebased + 0xfff + ((rebased >> 13) & 1)) >> 13;
  // Floats near 0.5 lie 2^-24 apart, as subnormal halves do, so the addition does the rounding.
  const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(rest) + 0.5f) - 0x3f000000;
  const uint32_t too_large = rest > 0x7f800000 ? 0x7e00 : 0x7c00;
  const uint32_t half = rest >= 0x47800000 ? too_large : rest >= 0x38800000 ? normal : subnormal;
  return {static_cast<uint16_t>(sign | half)};
#endif
}

template <class To, class From>
WHOLESTORE_HD inline To cast(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else {
    return from_float<To>(to_float(value));
  }
}

template <class T>
WHOLESTORE_HD inline T add(T a, T b) {
  if constexpr (std::is_same_v<T, Boolean>) {
    return {static_cast<uint8_t>(a.bits || b.bits)};
  } else if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<T>(a + b);
  } else {
    return from_float<T>(to_float(a) + to_float(b));
  }
}

// Each of these calls `body` with a value of the C++ type that stands for the element.

template <class Body>
decltype(auto) with_float_type(Element element, Body&& body) {
  switch (element) {
    case Element::f16:
      return body(Half{});
    case Element::bf16:
      return body(BFloat16{});
    case Element::f32:
      return body(float{});
    case Element::f64:
      return body(double{});
    default:
      throw Error(Error::Kind::bad_value, "there is no such arithmetic on this dtype");
  }
}

template <class Body>
decltype(auto) with_number_type(Element element, Body&& body) {
  switch (element) {
    case Element::boolean:
      return body(Boolean{});
    case Element::i8:
      return body(uint8_t{});
    case Element::i16:
      return body(uint16_t{});
    case Element::i32:
      return body(uint32_t{});
    case Element::i64:
      return body(uint64_t{});
    default:
      return with_float_type(element, body);
  }
}

// The casts that are fused into gather and scatter. torch does the others.
template <class Body>
void with_cast_types(Element from, Element to, Body&& body) {
  if (from == Element::f16 && to == Element::f32) return body(Half{}, float{});
  if (from == Element::bf16 && to == Element::f32) return body(BFloat16{}, float{});
  if (from == Element::f32 && to == Element::f16) return body(float{}, Half{});
  if (from == Element::f32 && to == Element::bf16) return body(float{}, BFloat16{});
  throw Error(Error::Kind::bad_value, "there is no fused cast between these dtypes");
}

}  // namespace wholestore
