#pragma once

#include "cuda/launch.cuh"

namespace wholestore::gpu {

// Atomics on one address take turns. So these two look first, and the many threads that have a
// frequent id mostly find that there is nothing to change.

// Gives the word that value if it is empty, and returns what it held. It stays once it has one.
template <class T>
__device__ T claim_word(T* word, T empty, T value) {
  const T held = *static_cast<volatile T*>(word);
  return held == empty ? atomicCAS(word, empty, value) : held;
}

__device__ inline void lower_word(uint32_t* word, uint32_t value) {
  if (value < *static_cast<volatile uint32_t*>(word)) atomicMin(word, value);
}

// A hash table in which equal ids compete for one slot, and the lowest bid wins. Bids are placed in
// one kernel and read in a later one.
struct Claims {
  static constexpr unsigned long long kEmpty = ~0ull;

  unsigned long long* ids = nullptr;
  uint32_t* bids = nullptr;
  uint32_t* slots = nullptr;  // for each bidder
  uint64_t capacity = 0;

  Claims() = default;
  Claims(Workspace& workspace, int64_t bidders) : capacity(2 * bidders + 1) {
    ids = workspace.take<unsigned long long>(capacity);
    bids = workspace.take<uint32_t>(capacity);
    slots = workspace.take<uint32_t>(bidders);
  }

  void clear(const Execution& execution) const {
    const size_t bytes = reinterpret_cast<char*>(bids + capacity) - reinterpret_cast<char*>(ids);
    fill_bytes(ids, 0xff, bytes, execution);
  }

  __device__ void bid(int64_t bidder, int64_t id, uint32_t amount) const {
    const auto wanted = static_cast<unsigned long long>(id);
    uint64_t slot = multiply_high(mix(id), capacity);
    for (;;) {
      const unsigned long long held = claim_word(ids + slot, kEmpty, wanted);
      if (held == kEmpty) atomicMin(bids + slot, amount);
      if (held == wanted) lower_word(bids + slot, amount);
      if (held == kEmpty || held == wanted) break;
      if (++slot == capacity) slot = 0;
    }
    slots[bidder] = static_cast<uint32_t>(slot);
  }

  __device__ uint32_t winning_bid(int64_t bidder) const { return bids[slots[bidder]]; }
};

}  // namespace wholestore::gpu
