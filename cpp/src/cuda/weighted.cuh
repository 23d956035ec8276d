#pragma once

#include "common/weighted_choice.hpp"
#include "cuda/draw.cuh"
#include "cuda/generator.cuh"

// A thread picks for a node of modest degree, and a block for a hub.

namespace wholestore::gpu {

// Enough to fill a GPU. Most nodes are no hubs, and are not worth starting a block for.
inline constexpr int64_t kMostHubBlocks = 8192;

__device__ inline bool is_for_a_block(const Candidates& item) {
  return item.degree > kMostEdgesOfAThread;
}

static __global__ void choose_weighted_kernel(Drawing drawing) {
#pragma unroll 1
  for (int64_t i = first_item(); i < drawing.most_items; i += item_stride()) {
    const int64_t count = drawing.picks_of(i);
    const Candidates& item = drawing.items[i];
    if (count == 0 || item.weights == nullptr || is_for_a_block(item)) continue;
    const Race race = Race::of(item, Generator(item.random));
    int64_t* chosen = drawing.chosen + drawing.offsets[i];
    if (item.fanout().draws_independently()) {
      const double total = Stretches(race.degree).sum(race, 0);
      draw_with_replacement(race, [&](int) { return total; }, count, chosen);
    } else if (!needs_race(item.fanout(), count, race.degree)) {
      list_weighted_edges(race, count, chosen);
    } else {
      Leaders leaders(chosen, count);
      for (int64_t edge = 0; edge < race.degree; ++edge) leaders.offer(race.result(edge));
      leaders.finish();
    }
  }
}

// A result that exactly `count` edges reach, found by the whole block a byte at a time.
__device__ inline uint64_t find_cutoff(const Race& race, uint32_t count) {
  __shared__ uint32_t bins[256], chosen_bin, in_bin, before_bin;
  uint64_t lowest = 0, highest = Race::kLast;
  for (int shift = 56; shift >= 0; shift -= 8) {
    for (int bin = threadIdx.x; bin < 256; bin += kBlockThreads) bins[bin] = 0;
    __syncthreads();
    const float horizon = Race::horizon(highest);
    for (int64_t edge = threadIdx.x; edge < race.degree; edge += kBlockThreads) {
      const uint64_t result = race.result_by(edge, horizon);
      if (lowest <= result && result <= highest) atomicAdd(&bins[result >> shift & 255], 1u);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      uint32_t bin = 0, before = 0;
      while (bin < 255 && before + bins[bin] < count) before += bins[bin++];
      chosen_bin = bin, in_bin = bins[bin], before_bin = before;
    }
    __syncthreads();
    lowest |= uint64_t{chosen_bin} << shift;
    highest = lowest | ((uint64_t{1} << shift) - 1);
    count -= before_bin;
    if (in_bin == count) break;
  }
  return highest;
}

// Each thread takes a run of the edges, so that the picks come out in order.
__device__ inline void list_finishers(const Race& race, uint64_t cutoff, int64_t count,
                                      int64_t* chosen) {
  __shared__ uint32_t found_by[kBlockThreads];
  const int64_t share = ceil_div(race.degree, kBlockThreads), begin = threadIdx.x * share;
  const int64_t end = begin + share < race.degree ? begin + share : race.degree;
  const float horizon = Race::horizon(cutoff);
  uint32_t found = 0;
  for (int64_t edge = begin; edge < end; ++edge) found += race.result_by(edge, horizon) <= cutoff;
  found_by[threadIdx.x] = found;
  __syncthreads();
  int64_t place = 0;
  for (unsigned thread = 0; found > 0 && thread < threadIdx.x; ++thread) place += found_by[thread];
  for (int64_t edge = begin; found > 0 && edge < end && place < count; ++edge) {
    if (race.result_by(edge, horizon) <= cutoff) chosen[place++] = edge, --found;
  }
  __syncthreads();  // before the next node overwrites the counts
}

__device__ inline void draw_for_hub(const Race& race, int64_t count, int64_t* chosen) {
  __shared__ double sums[Stretches::kMost];
  const Stretches stretches(race.degree);
  for (int i = threadIdx.x; i < stretches.count; i += kBlockThreads)
    sums[i] = stretches.sum(race, i);
  __syncthreads();
  if (threadIdx.x == 0) draw_with_replacement(race, [&](int i) { return sums[i]; }, count, chosen);
  __syncthreads();  // before the next node overwrites the sums
}

__device__ inline void choose_for_hub(const Drawing& drawing, int64_t i) {
  const Candidates& item = drawing.items[i];
  const Race race = Race::of(item, Generator(item.random));
  const int64_t count = drawing.picks_of(i);
  int64_t* chosen = drawing.chosen + drawing.offsets[i];
  if (item.fanout().draws_independently()) return draw_for_hub(race, count, chosen);
  const uint64_t cutoff = needs_race(item.fanout(), count, race.degree)
                              ? find_cutoff(race, static_cast<uint32_t>(count))
                              : Race::kLast;
  list_finishers(race, cutoff, count, chosen);
}

// A block's threads each look at one of its nodes, and then take the hubs among them together.
static __global__ void choose_for_hubs_kernel(Drawing drawing) {
  __shared__ unsigned finders[kBlockThreads], hubs;
#pragma unroll 1
  for (int64_t first = blockIdx.x; first < drawing.most_items; first += item_stride()) {
    if (threadIdx.x == 0) hubs = 0;
    __syncthreads();
    const int64_t i = first + int64_t{threadIdx.x} * gridDim.x;
    if (i < drawing.most_items && drawing.picks_of(i) != 0 && drawing.items[i].weights != nullptr &&
        is_for_a_block(drawing.items[i])) {
      finders[atomicAdd(&hubs, 1u)] = threadIdx.x;
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned n = 0; n < hubs; ++n) {
      choose_for_hub(drawing, first + int64_t{finders[n]} * gridDim.x);
    }
    __syncthreads();  // before the count is cleared
  }
}

}  // namespace wholestore::gpu
