// Copies rows by id and does nothing else: no checks, one address range, and a width that the
// compiler knows as ROW_BYTES.

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace {

#ifdef __AVX512F__
constexpr int kVectorBytes = 64;
#else
constexpr int kVectorBytes = 32;
#endif

enum class Stores { of_memcpy, plain, streaming };

#ifdef __AVX2__
template <int kBytes>
void stream(char* to, const char* from) {
  if constexpr (kBytes == 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  } else if constexpr (kBytes == 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  } else {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
  }
}
#endif

template <Stores kStores>
void copy_row(char* to, const char* from) {
#ifdef __AVX2__
  if (kStores == Stores::streaming) {
    constexpr int kWord = std::min(kVectorBytes, ROW_BYTES & -ROW_BYTES);  // which divides a row
#pragma GCC unroll 32
    for (int at = 0; at < ROW_BYTES; at += kWord) stream<kWord>(to + at, from + at);
    return;
  }
#endif
  if (kStores == Stores::plain && ROW_BYTES >= kVectorBytes) {
    using Vector = char __attribute__((vector_size(kVectorBytes), aligned(1), may_alias));
#pragma GCC unroll 32
    for (int next = 0; next < ROW_BYTES; next += kVectorBytes) {
      const int at = std::min(next, ROW_BYTES - kVectorBytes);
      *reinterpret_cast<Vector*>(to + at) = *reinterpret_cast<const Vector*>(from + at);
    }
    return;
  }
  memcpy(to, from, ROW_BYTES);
}

// Prefetches the first kFetched bytes of each row.
template <Stores kStores, int kLocality, int kFetched = ROW_BYTES>
void gather(const char* table, const int64_t* ids, int64_t count, int64_t ahead, char* out) {
  for (int64_t i = 0; i < count; ++i) {
    const char* coming = table + ids[i + ahead < count ? i + ahead : i] * ROW_BYTES;
    for (int at = 0; at < std::min(kFetched, ROW_BYTES); at += 64) {
      __builtin_prefetch(coming + at, 0, kLocality);
    }
    if (kFetched >= ROW_BYTES && ROW_BYTES % 64 != 0 && ROW_BYTES > 64) {
      __builtin_prefetch(coming + ROW_BYTES - 1, 0, kLocality);
    }
    copy_row<kStores>(out + i * ROW_BYTES, table + ids[i] * ROW_BYTES);
  }
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

}  // namespace

extern "C" void bare_gather(int form, const char* table, const int64_t* ids, int64_t count,
                            int64_t ahead, char* out) {
  using enum Stores;
  constexpr decltype(&gather<plain, 3>) kForms[] = {
      gather<streaming, 0>,      gather<streaming, 2>,      gather<streaming, 3>,
      gather<streaming, 0, 192>, gather<streaming, 3, 192>, gather<of_memcpy, 3>,
      gather<plain, 3, 128>};
  kForms[form](table, ids, count, ahead, out);
}
