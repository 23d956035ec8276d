#pragma once

#include "cpu/simd.hpp"

namespace wholestore::cpu {

// Whether to write a result past the caches. A small one is better left there for its reader.
inline bool is_worth_streaming(InstructionSet set, const void* out, int64_t rows,
                               int64_t row_bytes) {
  return has_avx2(set) && row_bytes >= 16 && rows * row_bytes >= 4 << 20 &&
         reinterpret_cast<uintptr_t>(out) % 16 == 0;
}

// Collects output in the first-level cache and streams it out, for rows that are converted or do
// not fall on 4-byte boundaries.
template <class Simd>
class StagedOutput {
 public:
  static constexpr int64_t kMostClaimed = 1024;

  explicit StagedOutput(std::byte* out) : out_(out) {}

  // Room for the next `bytes` of output.
  std::byte* claim(int64_t bytes) {
    if (held_ >= kFlushBytes) {
      const int64_t whole = held_ / kCacheLine * kCacheLine;
      Simd::stream(out_, stage_, whole);
      memcpy(stage_, stage_ + whole, kCacheLine);
      out_ += whole;
      held_ -= whole;
    }
    held_ += bytes;
    return stage_ + held_ - bytes;
  }

  void finish() { memcpy(out_, stage_, held_); }

 private:
  static constexpr int64_t kFlushBytes = 256;

  alignas(kCacheLine) std::byte stage_[kFlushBytes + kMostClaimed + kCacheLine];
  std::byte* out_;
  int64_t held_ = 0;
};

}  // namespace wholestore::cpu
