#pragma once

#include <algorithm>
#include <bit>

#include "common/weighted_choice.hpp"

namespace wholestore::cpu {

// Offers every edge that may beat the leaders. The loop that rules out the others vectorises.
inline void run_race(const Race race, Leaders& leaders) {
  constexpr int64_t kBlock = 64;
  for (int64_t first = 0; first < race.degree; first += kBlock) {
    const auto count = static_cast<uint32_t>(std::min(kBlock, race.degree - first));
    const float horizon = Race::horizon(leaders.last());
    uint8_t passes[kBlock] = {};
    uint32_t bits[kBlock];
    for (size_t k = 0; k < count; ++k) {
      bits[k] = column_bits(race.key, static_cast<uint32_t>(first + k));
      passes[k] = Race::may_finish_by(bits[k], race.weights[first + k], horizon);
    }
    uint64_t mask = 0;
    for (int word = 0; word < kBlock / 8; ++word) {
      uint64_t bytes;
      memcpy(&bytes, passes + 8 * word, 8);
      mask |= (bytes * 0x0102040810204080 >> 56) << 8 * word;  // one bit from each byte
    }
    for (; mask != 0; mask &= mask - 1) {
      const int k = std::countr_zero(mask);
      leaders.offer(Race::result_of(bits[k], race.weights[first + k], first + k));
    }
  }
}

// A result that `count` edges very likely beat, judging by the first weights.
inline uint64_t likely_cutoff(const Race& race, int64_t count) {
  const int64_t seen = std::min<int64_t>(race.degree, 32);
  float sum = 0;
  for (int64_t edge = 0; edge < seen; ++edge) sum += race.weights[edge];
  const double expected = count + 3 * std::sqrt(static_cast<double>(count));
  if (expected >= race.degree || sum == 0) return Race::kLast;
  return Race::result_at(expected / (race.degree - expected / 2) * seen / sum, UINT32_MAX);
}

// The cutoff saves most of the logarithms, and never changes the picks.
inline void choose_by_race(const Race& race, int64_t first, int64_t count, int64_t* chosen) {
  const uint64_t cutoff = likely_cutoff(race, count);
  Leaders leaders(chosen, count, cutoff);
  run_race(race, leaders);
  if (leaders.last() == cutoff) {
    leaders = Leaders(chosen, count);
    run_race(race, leaders);
  }
  leaders.finish(first);
}

}  // namespace wholestore::cpu
