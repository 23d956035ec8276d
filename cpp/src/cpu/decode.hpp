#pragma once

#include <cstring>

#include "common/codec.hpp"
#include "cpu/simd.hpp"

namespace wholestore::cpu {

template <Codec kCodec>
RowDecoder<kCodec> decoder_of(const std::byte* row, int64_t row_bytes) {
  uint32_t words[2] = {};
  memcpy(words, row + row_bytes - trailer_bytes(kCodec), trailer_bytes(kCodec));
  return {words[0], words[1]};
}

// The column begins a byte.
template <Codec kCodec>
const uint8_t* codes_at(const std::byte* row, int64_t column) {
  return reinterpret_cast<const uint8_t*>(row) + column * code_bits(kCodec) / 8;
}

// Calls visit(i, code) for `count` codes, the first of which begins a byte.
template <Codec kCodec, class Visit>
void for_each_code(const uint8_t* codes, int64_t count, Visit visit) {
  if constexpr (kCodec == Codec::int4) {
    for (int64_t i = 0; i < count / 2; ++i) {
      const uint8_t pair = codes[i];
      visit(2 * i, pair & 15);
      visit(2 * i + 1, pair >> 4);
    }
    if (count % 2 != 0) visit(count - 1, codes[count / 2] & 15);
  } else {
    for (int64_t i = 0; i < count; ++i) visit(i, codes[i]);
  }
}

#ifdef __x86_64__
// The same bits as the decoder gives for each code.
WHOLESTORE_AVX2 inline __m256 decode_eight(RowDecoder<Codec::int8> decoder,
                                           const std::byte* codes) {
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes));
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes)) * decoder.scale() + decoder.bias();
}
#endif

}  // namespace wholestore::cpu
