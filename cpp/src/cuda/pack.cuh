#pragma once

#include <type_traits>

#include "common/element.hpp"
#include "cuda/launch.cuh"

namespace wholestore::gpu {

template <int Bytes>
using Word = std::conditional_t<
    Bytes == 16, uint4,
    std::conditional_t<Bytes == 8, uint2,
                       std::conditional_t<Bytes == 4, uint32_t,
                                          std::conditional_t<Bytes == 2, uint16_t, uint8_t>>>>;

// N elements that are loaded and stored with one instruction.
template <class T, int N>
struct Pack {
  static constexpr int kBytes = N * sizeof(T);

  T values[N];

  __device__ static Pack load(const std::byte* from) {
    return bits_as<Pack>(*reinterpret_cast<const Word<kBytes>*>(from));
  }
  __device__ void store(std::byte* to) const {
    *reinterpret_cast<Word<kBytes>*>(to) = bits_as<Word<kBytes>>(*this);
  }
};

// A number whose lowest set bit is the alignment of every row. Shards start on a page.
inline uintptr_t alignment_bits(const void* base, int64_t row_bytes) {
  return reinterpret_cast<uintptr_t>(base) | row_bytes;
}

// Calls `body` with the largest power of two up to Most that divides `bits`, as a constant.
template <int Most, class Body>
void with_pack_size(uintptr_t bits, Body&& body) {
  if constexpr (Most > 1) {
    if (bits % Most != 0) return with_pack_size<Most / 2>(bits, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace wholestore::gpu
