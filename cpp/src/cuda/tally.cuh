#pragma once

#include "cuda/launch.cuh"

namespace wholestore::gpu {

// Every thread of the block calls this, once, to add to `counter` and to the one after it. The
// block sums first, since the compiler does not merge a warp's 64-bit atomics.
__device__ inline void add_to(const Tally& tally, Tally::Counter counter, unsigned amount,
                              unsigned next_amount) {
  if (tally.counters == nullptr) return;
  __shared__ unsigned sums[2];
  if (threadIdx.x < 2) sums[threadIdx.x] = 0;
  __syncthreads();
  if (amount != 0) atomicAdd(&sums[0], amount);
  if (next_amount != 0) atomicAdd(&sums[1], next_amount);
  __syncthreads();
  if (threadIdx.x < 2 && sums[threadIdx.x] != 0) {
    unsigned long long* stripe =
        tally.counters + blockIdx.x % Tally::kStripes * Tally::kStripeWords;
    atomicAdd(stripe + counter + threadIdx.x, 1ull * sums[threadIdx.x]);
  }
}

static_assert(Tally::kOtherRows == Tally::kOwnRows + 1 && Tally::kMisses == Tally::kHits + 1);

// One thread's part of the rows that a kernel moves.
struct RowCount {
  unsigned own = 0, other = 0;

  __device__ void count(const Tally& tally, const TableView& table, int64_t id) {
    own += tally.owns(id);
    other += table.contains(id) && !tally.owns(id);
  }

  __device__ void report(const Tally& tally) const { add_to(tally, Tally::kOwnRows, own, other); }
};

}  // namespace wholestore::gpu
