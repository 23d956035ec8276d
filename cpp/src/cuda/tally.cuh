#pragma once

#include "cuda/launch.cuh"

namespace wholestore::gpu {

// A warp's threads add to one address, which the compiler makes one atomic of.
__device__ inline void add_to(const Tally& tally, Tally::Counter counter, unsigned amount) {
  if (amount == 0 || tally.counters == nullptr) return;
  const unsigned stripe = blockIdx.x % Tally::kStripes;
  atomicAdd(tally.counters + stripe * Tally::kStripeWords + counter, 1ull * amount);
}

// One thread's part of the rows that a kernel moves.
struct RowCount {
  unsigned own = 0, other = 0;

  __device__ void count(const Tally& tally, const TableView& table, int64_t id) {
    own += tally.owns(id);
    other += table.contains(id) && !tally.owns(id);
  }

  __device__ void report(const Tally& tally) const {
    add_to(tally, Tally::kOwnRows, own);
    add_to(tally, Tally::kOtherRows, other);
  }
};

}  // namespace wholestore::gpu
