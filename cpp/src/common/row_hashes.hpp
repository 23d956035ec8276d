#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "common/random.hpp"

namespace wholestore {

// Rows that lie side by side, and 64 bits for each, by which an incremental save finds those that
// changed. Two rows that differ in one word of 8 bytes never share a hash, and others do by chance
// alone. Trained runs keep such hashes of their data, so they must stay as they are.
struct RowHashes {
  const std::byte* rows;
  int64_t count;
  int64_t row_bytes;
  uint64_t seed;
  uint64_t* hashes;
};

// Takes in a row's next 8 bytes, or its last few.
WHOLESTORE_HD inline uint64_t absorb(uint64_t state, const std::byte* next, int64_t bytes) {
  uint64_t word = 0;
  if (bytes == 8) {
    memcpy(&word, next, 8);
  } else {
    for (int i = 0; i < bytes; ++i) word |= static_cast<uint64_t>(next[i]) << (8 * i);
  }
  return mix(state ^ word);
}

}  // namespace wholestore
