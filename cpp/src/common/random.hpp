#pragma once

#include <cstdint>

#include "wholestore/divider.hpp"

namespace wholestore {

// SplitMix64's finaliser: a bijection in which every input bit changes half the output bits.
WHOLESTORE_HD inline uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// An independent key for each index under a parent key.
WHOLESTORE_HD inline uint64_t derive(uint64_t key, uint64_t index) {
  return mix(key + (index + 1) * 0x9e3779b97f4a7c15);
}

// A cheaper hash of 32 bits, for loops that vectorise. The constants are those of "lowbias32".
WHOLESTORE_HD inline uint32_t mix32(uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x7feb352d;
  bits = (bits ^ (bits >> 15)) * 0x846ca68b;
  return bits ^ (bits >> 16);
}

// 32 random bits for each column under a row's key.
WHOLESTORE_HD inline uint32_t column_bits(uint64_t row_key, uint32_t column) {
  const uint32_t low = static_cast<uint32_t>(row_key), high = static_cast<uint32_t>(row_key >> 32);
  return mix32(mix32(low + column * 0x9e3779b9) ^ high);
}

// The fields of RAFT's RngState. `subsequence` tells one sampling call from the next.
struct RandomState {
  uint64_t seed = 0;
  uint64_t subsequence = 0;
};

// Neighbouring PCG streams are correlated and skipping ahead is slow, so the call and the node are
// hashed into the seed.
WHOLESTORE_HD inline uint64_t node_seed(uint64_t seed, uint64_t subsequence, int64_t node) {
  return derive(derive(mix(seed), subsequence), node);
}

// A number below `count` for each index, uniform to within count / 2^64.
WHOLESTORE_HD inline int64_t keyed_draw(RandomState state, int64_t index, uint64_t count) {
  return multiply_high(node_seed(state.seed, state.subsequence, index), count);
}

}  // namespace wholestore
