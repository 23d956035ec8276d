#pragma once

#include <cfloat>

#include "common/candidates.hpp"
#include "common/normal.hpp"

// Weighted sampling without replacement is a race: each edge finishes after an exponential time
// divided by its weight, and the first to finish are picked. Picks are listed in edge order.

namespace wholestore {

// An exponential value that rises with `bits`, and is never below `unit_interval(bits)`.
WHOLESTORE_HD inline float exponential(uint32_t bits) {
  // Near zero, 1 - u would round away the digits that decide a race among many edges.
  const float u = unit_interval(bits);
  const float small = 2 * portable_atanh(u / (2 - u)), large = -portable_log(unit_interval(~bits));
  return u < 0.25f ? small : large;
}

// One node's edges, of which there are fewer than 2^32.
struct Race {
  // A result is the top 32 bits of a time as a double, and then the edge. So none are equal.
  static constexpr uint64_t kLast = ~uint64_t{0} - 1, kNever = ~uint64_t{0};

  const float* weights;
  int64_t degree;
  uint64_t key;

  template <class Generator>
  WHOLESTORE_HD static Race of(const Candidates& edges, Generator generator) {
    const uint64_t low = generator.below(UINT32_MAX), high = generator.below(UINT32_MAX);
    return {edges.weights, edges.degree, high << 32 | low};
  }

  WHOLESTORE_HD static uint64_t result_at(double time) {
    return bits_as<uint64_t>(time) >> 31 << 32;
  }

  WHOLESTORE_HD static uint32_t time_of(uint32_t bits, float weight) {
    return static_cast<uint32_t>(bits_as<uint64_t>(double{exponential(bits)} / weight) >> 31);
  }

  // A time that no result up to `result` exceeds, with room for rounding.
  WHOLESTORE_HD static float horizon(uint64_t result) {
    const double time = bits_as<double>(result >> 32 << 31) * 1.0001;
    if (!(time < FLT_MAX)) return INFINITY;
    return time < FLT_MIN ? FLT_MIN : static_cast<float>(time);
  }

  // False for nearly all edges that finish later, without a logarithm.
  WHOLESTORE_HD static bool may_finish_by(uint32_t bits, float weight, float horizon) {
    return unit_interval(bits) <= horizon * weight;
  }

  WHOLESTORE_HD uint64_t result(uint32_t edge) const {
    if (weights[edge] == 0) return kNever;
    return uint64_t{time_of(column_bits(key, edge), weights[edge])} << 32 | edge;
  }

  // The edge's result, or perhaps `kNever` if that lies past the horizon.
  WHOLESTORE_HD uint64_t result_by(uint32_t edge, float horizon) const {
    return may_finish_by(column_bits(key, edge), weights[edge], horizon) ? result(edge) : kNever;
  }
};

// The `capacity` lowest results so far, in a heap that borrows the memory of the node's picks.
class Leaders {
 public:
  WHOLESTORE_HD Leaders(int64_t* picks, int64_t capacity)
      : heap_(reinterpret_cast<uint64_t*>(picks)), capacity_(capacity) {
    for (int64_t i = 0; i < capacity; ++i) heap_[i] = Race::kLast;
  }

  WHOLESTORE_HD uint64_t last() const { return heap_[0]; }

  WHOLESTORE_HD void offer(uint64_t result) {
    if (result < last()) sink(result, capacity_);
  }

  // Turns the results into their edges, in rising order.
  WHOLESTORE_HD void finish() {
    const int64_t count = capacity_;
    for (int64_t i = 0; i < count; ++i) heap_[i] = static_cast<uint32_t>(heap_[i]);
    for (int64_t i = count / 2; i-- > 0;) sink(heap_[i], count, i);
    for (int64_t size = count - 1; size > 0; --size) {
      const uint64_t displaced = heap_[size];
      heap_[size] = heap_[0];
      sink(displaced, size);
    }
  }

 private:
  WHOLESTORE_HD void sink(uint64_t value, int64_t size, int64_t at = 0) {
    for (int64_t child; (child = 2 * at + 1) < size; at = child) {
      child += child + 1 < size && heap_[child + 1] > heap_[child];
      if (heap_[child] <= value) break;
      heap_[at] = heap_[child];
    }
    heap_[at] = value;
  }

  uint64_t* heap_;
  int64_t capacity_;
};

WHOLESTORE_HD inline void list_weighted_edges(const Race& race, int64_t count, int64_t* chosen) {
  for (int64_t edge = 0, found = 0; found < count && edge < race.degree; ++edge) {
    chosen[found] = edge;
    found += race.weights[edge] > 0;
  }
}

// A GPU gives a node with more edges a block of threads.
inline constexpr int64_t kMostEdgesOfAThread = 256;

// Every backend adds a node's weights a stretch at a time, and then those sums in order. So a GPU
// can spread a hub over many threads and give the CPU's picks. Any other node has one stretch.
struct Stretches {
  static constexpr int kMost = 256, kShortest = 32;

  int64_t length;
  int count = 0;

  WHOLESTORE_HD explicit Stretches(int64_t degree) : length(ceil_div(degree, kMost)) {
    if (length < kShortest) length = degree <= kMostEdgesOfAThread ? degree : kShortest;
    if (degree > 0) count = 1 + static_cast<uint32_t>(degree - 1) / static_cast<uint32_t>(length);
  }

  WHOLESTORE_HD int64_t end(const Race& race, int stretch) const {
    return stretch + 1 < count ? (stretch + 1) * length : race.degree;
  }

  WHOLESTORE_HD double sum(const Race& race, int stretch) const {
    double total = 0;
    for (int64_t edge = stretch * length, last = end(race, stretch); edge < last; ++edge) {
      total += race.weights[edge];
    }
    return total;
  }
};

// Sums of exponential gaps are sorted uniform points, so one walk over the weights meets them all.
// `sum_of` gives the sum of a stretch, and some weight must be positive.
template <class SumOf>
WHOLESTORE_HD void draw_with_replacement(const Race& race, SumOf sum_of, int64_t count,
                                         int64_t* chosen) {
  const Stretches stretches(race.degree);
  double total = 0, all_gaps = 0;
  int last_stretch = 0, stretch = 0;
  for (int i = 0; i < stretches.count; ++i) {
    total += sum_of(i);
    if (sum_of(i) > 0) last_stretch = i;
  }
  int64_t last_edge = stretches.end(race, last_stretch) - 1;
  while (last_edge > 0 && !(race.weights[last_edge] > 0)) --last_edge;
  for (int64_t i = 0; i <= count; ++i) all_gaps += exponential(column_bits(race.key, i));
  double gaps = 0, before = 0, within = race.weights[0];
  for (int64_t i = 0, edge = 0; i < count; ++i) {
    gaps += exponential(column_bits(race.key, i));
    const auto falls_short = [&](double sum) { return (before + sum) * all_gaps <= gaps * total; };
    while (stretch < last_stretch && falls_short(sum_of(stretch))) {
      before += sum_of(stretch++);
      within = race.weights[edge = stretch * stretches.length];
    }
    while (edge < last_edge && falls_short(within)) within += race.weights[++edge];
    chosen[i] = edge;
  }
}

// Whether `count` picks are fewer than the edges that could be picked, as far as `count` tells.
WHOLESTORE_HD inline bool needs_race(Fanout fanout, int64_t count, int64_t degree) {
  return count == fanout.limit && count < degree;
}

}  // namespace wholestore
