#pragma once

#include <algorithm>
#include <bit>

#include "common/weighted_choice.hpp"

// Loops here run over a fixed number of lanes, which the compiler turns into one vector.

namespace wholestore::cpu {

inline constexpr int kLanes = 8;

// A run of a node's edges, with their random bits. Weights past the end are 0.
struct RaceBlock {
  static constexpr int kEdges = 64;

  float weights[kEdges + kLanes];
  uint32_t bits[kEdges];
  int count;

  RaceBlock(const Race& race, int64_t first)
      : count(static_cast<int>(std::min<int64_t>(kEdges, race.degree - first))) {
    memcpy(weights, race.weights + first, count * sizeof(float));
    std::fill_n(weights + count, kLanes, 0.f);
    for (int at = 0; at < count; at += kLanes) {
      const auto edge = static_cast<uint32_t>(first + at);
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane)
        bits[at + lane] = column_bits(race.key, edge + lane);
    }
  }

  float mean_weight() const {
    float sums[kLanes] = {}, sum = 0;
    for (int at = 0; at < count; at += kLanes) {
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += weights[at + lane];
    }
    for (const float part : sums) sum += part;
    return sum / count;
  }

  // A bit for each edge that may finish by then.
  uint64_t contenders(float horizon) const {
    static constexpr uint32_t kBits[kLanes] = {1, 2, 4, 8, 16, 32, 64, 128};
    uint64_t mask = 0;
    for (int at = 0; at < count; at += kLanes) {
      uint32_t found = 0;
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane) {
        found |= kBits[lane] & -Race::may_finish_by(bits[at + lane], weights[at + lane], horizon);
      }
      mask |= uint64_t{found} << at;
    }
    return mask;
  }
};

// The few edges that may beat a cutoff, ranked without a branch.
class Shortlist {
 public:
  static constexpr int kMost = 128;

  bool add(const RaceBlock& block, int64_t first, float horizon) {
    uint64_t mask = block.contenders(horizon);
    if (size_ + std::popcount(mask) > kMost) return false;
    for (; mask != 0; mask &= mask - 1, ++size_) {
      const int k = std::countr_zero(mask);
      bits_[size_] = block.bits[k];
      weights_[size_] = block.weights[k];
      edges_[size_] = static_cast<uint32_t>(first + k);
    }
    return true;
  }

  // False unless `count` edges beat the cutoff, and no others tie with them.
  bool choose(uint64_t cutoff, int count, int64_t* chosen) {
    std::fill_n(bits_ + size_, kLanes, 0);
    std::fill_n(weights_ + size_, kLanes, 0.f);
    uint32_t times[kMost + kLanes], ranks[kMost + kLanes];
    for (int at = 0; at < size_; at += kLanes) {
#pragma GCC unroll 1
      for (int k = at; k < at + kLanes; ++k) times[k] = Race::time_of(bits_[k], weights_[k]);
    }
    for (int at = 0; at < size_; at += kLanes) {
      uint32_t no_later[kLanes] = {};
      for (int other = 0; other < size_; ++other) {
#pragma GCC unroll 1
        for (int lane = 0; lane < kLanes; ++lane)
          no_later[lane] += times[other] <= times[at + lane];
      }
      std::copy_n(no_later, kLanes, ranks + at);
    }
    int found = 0;
    for (int k = 0; k < size_; ++k) {
      edges_[found] = edges_[k];
      found += (ranks[k] <= static_cast<uint32_t>(count)) & (times[k] <= cutoff >> 32);
    }
    for (int k = 0; k < found; ++k) chosen[k] = edges_[k];
    return found == count;
  }

 private:
  uint32_t bits_[kMost + kLanes], edges_[kMost];
  float weights_[kMost + kLanes];
  int size_ = 0;
};

// Guesses from the first weights a time by which enough edges finish, and looks only at those.
inline bool choose_by_shortlist(const Race& race, int count, int64_t* chosen) {
  const RaceBlock start(race, 0);
  const float wanted = count + 2.5f * std::sqrt(static_cast<float>(count)) + 1;
  const uint64_t cutoff = wanted < race.degree
                              ? Race::result_at(wanted / (race.degree * start.mean_weight()))
                              : Race::kLast;
  const float horizon = Race::horizon(cutoff);
  Shortlist shortlist;
  bool fits = shortlist.add(start, 0, horizon);
  for (int64_t first = RaceBlock::kEdges; fits && first < race.degree; first += RaceBlock::kEdges) {
    fits = shortlist.add(RaceBlock(race, first), first, horizon);
  }
  return fits && shortlist.choose(cutoff, count, chosen);
}

inline void choose_with_replacement(const Race& race, int64_t count, int64_t* chosen) {
  const Stretches stretches(race.degree);
  double sums[Stretches::kMost];
  for (int i = 0; i < stretches.count; ++i) sums[i] = stretches.sum(race, i);
  draw_with_replacement(race, [&](int i) { return sums[i]; }, count, chosen);
}

// Both ways give the same picks.
inline void choose_by_race(const Race& race, int64_t count, int64_t* chosen) {
  if (count <= Shortlist::kMost / 2 && choose_by_shortlist(race, count, chosen)) return;
  Leaders leaders(chosen, count);
  for (int64_t first = 0; first < race.degree; first += RaceBlock::kEdges) {
    const RaceBlock block(race, first);
    for (uint64_t mask = block.contenders(Race::horizon(leaders.last())); mask; mask &= mask - 1) {
      leaders.offer(race.result(first + std::countr_zero(mask)));
    }
  }
  leaders.finish();
}

}  // namespace wholestore::cpu
