#pragma once

namespace wholestore::cpu {

enum class CacheLevel { first = 3, second = 2 };

template <CacheLevel kLevel = CacheLevel::first>
inline void prefetch_line(const void* address) {
  __builtin_prefetch(address, 0, static_cast<int>(kLevel));
  // gcc takes a function that only prefetches for one without effect, and drops the calls to it.
  asm volatile("");
}

}  // namespace wholestore::cpu
