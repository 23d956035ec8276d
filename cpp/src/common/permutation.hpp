#pragma once

#include <algorithm>
#include <bit>

#include "common/random.hpp"

namespace wholestore {

// A keyed shuffle of [0, count) that takes no memory: a Feistel network, applied again until the
// result falls in the range.
class Permutation {
 public:
  Permutation(int64_t count, RandomState state)
      : count_(count),
        key_(derive(mix(state.seed), state.subsequence)),
        // Networks on very few bits are measurably uneven.
        half_bits_(std::max<int>(4, (std::bit_width(count_ - 1) + 1) / 2)) {}

  int64_t operator[](int64_t index) const {
    uint64_t value = index;
    do value = scramble(value);
    while (value >= count_);
    return value;
  }

 private:
  uint64_t scramble(uint64_t value) const {
    const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
    uint64_t left = value >> half_bits_, right = value & mask;
    for (uint64_t round = 0; round < 8; ++round) {
      left ^= derive(key_, right * 8 + round) & mask;
      std::swap(left, right);
    }
    return left << half_bits_ | right;
  }

  uint64_t count_, key_;
  int half_bits_;
};

}  // namespace wholestore
