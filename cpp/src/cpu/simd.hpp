#pragma once

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/element.hpp"

namespace wholestore::cpu {

enum class InstructionSet { portable, avx2, avx512, neon };

// The widest set that pays on this processor, unless WHOLESTORE_PORTABLE=1.
InstructionSet best_instruction_set();

// Few loops have a form for AVX-512. The others run their form for AVX2 on such a processor.
inline bool has_avx2(InstructionSet set) {
  return set == InstructionSet::avx2 || set == InstructionSet::avx512;
}

inline constexpr int64_t kCacheLine = 64;

struct Portable {
  static constexpr int kVectorBytes = 16;

  // Writes bytes that will not be read soon. `to` and `bytes` are multiples of 16.
  static void stream(std::byte* to, const std::byte* from, int64_t bytes) {
    memcpy(to, from, bytes);
  }
  // The same where they are only multiples of 4, for 16 bytes or more.
  static void stream_words(std::byte* to, const std::byte* from, int64_t bytes) {
    memcpy(to, from, bytes);
  }
  static void finish_streaming() {}

  template <class To, class From>
  static void convert(To* __restrict to, const From* __restrict from, int64_t count) {
    for (int64_t i = 0; i < count; ++i) to[i] = cast<To>(from[i]);
  }
};

#ifdef __x86_64__
#define WHOLESTORE_AVX2 __attribute__((target("avx2,fma,f16c,bmi,bmi2")))
#define WHOLESTORE_AVX512 __attribute__((target("avx512f,avx2,fma,f16c,bmi,bmi2")))

struct Avx2 : Portable {
  static constexpr int kVectorBytes = 32;

  using Portable::convert;

  WHOLESTORE_AVX2 static void stream(std::byte* to, const std::byte* from, int64_t bytes) {
    const auto stream16 = [=](int64_t at) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    };
    if (bytes == 16) return stream16(0);
    int64_t at = reinterpret_cast<uintptr_t>(to) & 16;
    if (at > 0) stream16(0);
    for (; at + 32 <= bytes; at += 32) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at)));
    }
    if (at < bytes) stream16(at);
  }

  WHOLESTORE_AVX2 static void stream_words(std::byte* to, const std::byte* from, int64_t bytes) {
    const auto stream_few = [=](int64_t at, int64_t end) {
      for (; at < end; at += 4) {
        int word;
        memcpy(&word, from + at, 4);
        _mm_stream_si32(reinterpret_cast<int*>(to + at), word);
      }
    };
    const int64_t head = -reinterpret_cast<uintptr_t>(to) & 15, middle = (bytes - head) & -16;
    stream_few(0, head);
    if (middle > 0) stream(to + head, from + head, middle);
    stream_few(head + middle, bytes);
  }
  static void finish_streaming() { _mm_sfence(); }

  // Copies a cache line's worth of bytes. To stream them, `to` must begin a line.
  WHOLESTORE_AVX2 static void copy_line(std::byte* to, const std::byte* from, bool streams) {
    const auto* halves = reinterpret_cast<const __m256i*>(from);
    const __m256i low = _mm256_loadu_si256(halves), high = _mm256_loadu_si256(halves + 1);
    auto* line = reinterpret_cast<__m256i*>(to);
    if (streams) return _mm256_stream_si256(line, low), _mm256_stream_si256(line + 1, high);
    _mm256_storeu_si256(line, low), _mm256_storeu_si256(line + 1, high);
  }

  WHOLESTORE_AVX2 static void convert(float* to, const Half* from, int64_t count) {
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
    for (; i < count; ++i) to[i] = _cvtsh_ss(from[i].bits);
  }

  // `to` is aligned to 32 bytes, and `count` is a multiple of 8.
  template <class Narrow>
  WHOLESTORE_AVX2 static void stream_widened(float* to, const Narrow* from, int64_t count) {
    for (int64_t i = 0; i < count; i += 8) {
      const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      if constexpr (std::is_same_v<Narrow, Half>) {
        _mm256_stream_ps(to + i, _mm256_cvtph_ps(bits));
      } else {
        _mm256_stream_ps(to + i,
                         _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16)));
      }
    }
  }

  WHOLESTORE_AVX2 static void convert(Half* to, const float* from, int64_t count) {
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
    for (; i < count; ++i) to[i].bits = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
  }
};

struct Avx512 : Avx2 {
  static constexpr int kVectorBytes = 64;

  WHOLESTORE_AVX512 static void copy_line(std::byte* to, const std::byte* from, bool streams) {
    const __m512i bits = _mm512_loadu_si512(from);
    auto* line = reinterpret_cast<__m512i*>(to);
    streams ? _mm512_stream_si512(line, bits) : _mm512_storeu_si512(line, bits);
  }
};

// Flattening compiles all that `body` calls for AVX2 too, without AVX2 copies of shared inline
// functions, which the linker might choose for the portable path.
template <class Body>
WHOLESTORE_AVX2 __attribute__((flatten)) void run_with_avx2(Body& body) {
  body(Avx2{});
}

template <class Body>
WHOLESTORE_AVX512 __attribute__((flatten)) void run_with_avx512(Body& body) {
  body(Avx512{});
}
#elif defined(__aarch64__)
// Every such processor has NEON, so the compiler vectorises the other loops for it unasked.
struct Neon : Portable {
  using Portable::convert;

  static void convert(float* to, const Half* from, int64_t count) {
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
      const float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(&from[i].bits));
      vst1q_f32(to + i, vcvt_f32_f16(vget_low_f16(halves)));
      vst1q_f32(to + i + 4, vcvt_high_f32_f16(halves));
    }
    for (; i < count; ++i) to[i] = bits_as<float16_t>(from[i]);
  }

  static void convert(Half* to, const float* from, int64_t count) {
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
      const float16x4_t low = vcvt_f16_f32(vld1q_f32(from + i));
      const float16x8_t halves = vcvt_high_f16_f32(low, vld1q_f32(from + i + 4));
      vst1q_u16(&to[i].bits, vreinterpretq_u16_f16(halves));
    }
    for (; i < count; ++i) to[i] = bits_as<Half>(static_cast<float16_t>(from[i]));
  }
};
#endif

// Calls `body` with a Portable, an Avx2 or a Neon.
template <class Body>
void with_instruction_set([[maybe_unused]] InstructionSet set, Body&& body) {
#ifdef __x86_64__
  if (has_avx2(set)) return run_with_avx2(body);
#elif defined(__aarch64__)
  if (set == InstructionSet::neon) return body(Neon{});
#endif
  body(Portable{});
}

// The same, or with an Avx512. Each use compiles its loop once more, so it is for those that gain.
template <class Body>
void with_widest_instruction_set(InstructionSet set, Body&& body) {
#ifdef __x86_64__
  if (set == InstructionSet::avx512) return run_with_avx512(body);
#endif
  with_instruction_set(set, body);
}

}  // namespace wholestore::cpu
