#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "cpu/prefetch.hpp"

// Dot products of rows and queries, for vectors of any width. They may round in any order.
namespace wholestore::cpu {

inline constexpr int kPanel = 16;  // queries that lie transposed, and are multiplied together
inline constexpr int kTile = 24;   // rows that meet every panel while they are in the cache

// Their sums fill 12 vectors, which stay in registers.
template <int kLanes>
inline constexpr int kRowsAtOnce = 12 * kLanes / kPanel;

template <int kLanes>
struct Floats {
  typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
};

inline void prefetch_past(const float* numbers, int64_t bytes) {
  prefetch_line(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(numbers) + bytes));
}

template <int kMostLanes, bool kPrefetches = false>
float dot(const float* row, const float* other, int64_t width) {
  constexpr int kLanes = std::min(kMostLanes, 8);  // more would leave longer scalar tails
  constexpr int64_t kBytesAhead = 4096;
  using Lanes = typename Floats<kLanes>::Vector;
  using Four = Floats<4>::Vector;
  Lanes sums[2] = {};
  const auto add = [&](int to, int64_t at) {
    sums[to] +=
        *reinterpret_cast<const Lanes*>(row + at) * *reinterpret_cast<const Lanes*>(other + at);
  };
  int64_t at = 0;
  for (; at + 2 * kLanes <= width; at += 2 * kLanes) {
    if (kPrefetches) prefetch_past(row + at, kBytesAhead);
    add(0, at);
    add(1, at + kLanes);
  }
  if (at + kLanes <= width) add(0, std::exchange(at, at + kLanes));
  const Lanes both = sums[0] + sums[1];
  Four four = {};
  for (int part = 0; part < kLanes / 4; ++part) four += reinterpret_cast<const Four*>(&both)[part];
  float sum = (four[0] + four[2]) + (four[1] + four[3]);
  for (; at < width; ++at) sum += row[at] * other[at];
  return sum;
}

// The products of `kRowsAtOnce` rows with a panel. It prefetches as many rows of the next tile.
template <int kLanes>
void multiply(const float* const* rows, const float* panel, int64_t width,
              float (*products)[kPanel]) {
  using Lanes = typename Floats<kLanes>::Vector;
  constexpr int kRows = kRowsAtOnce<kLanes>, kVectors = kPanel / kLanes;
  Lanes sums[kRows][kVectors] = {};
  for (int64_t at = 0; at < width; ++at) {
    prefetch_past(rows[0], (kTile * width + kRows * at) * sizeof(float));
    const Lanes* column = reinterpret_cast<const Lanes*>(panel + at * kPanel);
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] += rows[i / kVectors][at] * column[i % kVectors];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    reinterpret_cast<Lanes*>(products)[i] = sums[i / kVectors][i % kVectors];
  }
}

}  // namespace wholestore::cpu
