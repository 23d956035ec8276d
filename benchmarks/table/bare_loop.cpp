// Copies rows by id and does nothing else: no checks, one address range, and a width that the
// compiler knows as ROW_BYTES.

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace {

template <bool kStreaming>
void copy_row(char* to, const char* from) {
#ifdef __AVX2__
  constexpr int kWord = ROW_BYTES % 32 == 0 ? 32 : 16;
  for (int at = 0; kStreaming && at < ROW_BYTES; at += kWord) {
    if constexpr (kWord == 32) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at)));
    } else {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
  if (kStreaming) return;
#endif
  memcpy(to, from, ROW_BYTES);
}

template <int kLocality, bool kStreaming>
void gather(const char* table, const int64_t* ids, int64_t count, int64_t ahead, char* out) {
  for (int64_t i = 0; i < count; ++i) {
    const char* coming = table + ids[i + ahead < count ? i + ahead : i] * ROW_BYTES;
    for (int at = 0; at < ROW_BYTES; at += 64) __builtin_prefetch(coming + at, 0, kLocality);
    if (ROW_BYTES % 64 != 0 && ROW_BYTES > 64) {
      __builtin_prefetch(coming + ROW_BYTES - 1, 0, kLocality);
    }
    copy_row<kStreaming>(out + i * ROW_BYTES, table + ids[i] * ROW_BYTES);
  }
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

}  // namespace

extern "C" void bare_gather(int form, const char* table, const int64_t* ids, int64_t count,
                            int64_t ahead, char* out) {
  constexpr decltype(&gather<0, true>) kForms[] = {gather<0, true>, gather<2, true>,
                                                   gather<3, true>, gather<3, false>};
  kForms[form](table, ids, count, ahead, out);
}
