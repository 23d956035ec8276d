#pragma once

#include "common/random.hpp"
#include "common/views.hpp"

// Hash tables of 64-bit keys. No key is reserved, since what marks an entry as free is not its key.
// `Words` says how a word changes: atomically on a GPU, and plainly in a CPU's single loop.

namespace wholestore {

// Checkpoints depend on this: each rank holds one range of the hash.
WHOLESTORE_HD inline int64_t owner_of_key(int64_t key, int64_t ranks) {
  return multiply_high(mix(key), static_cast<uint64_t>(ranks));
}

// Independent of the owner, so that one rank's keys spread over all places.
WHOLESTORE_HD inline int64_t home_of_key(int64_t key, int64_t places) {
  return multiply_high(derive(key, 0), static_cast<uint64_t>(places));
}

// One cache line, which is empty when it holds zeros.
struct alignas(64) KeyBucket {
  static constexpr int kEntries = 5;

  int64_t keys[kEntries];
  uint32_t slots[kEntries];  // one more than the key's slot, or 0 in a free entry
  uint32_t passed;  // the keys that found it full and lie further on, so erasing leaves no marks

  // Without a branch, since which entry matches cannot be predicted.
  WHOLESTORE_HD uint32_t match(int64_t key) const {
    uint32_t found = 0;
    for (int entry = 0; entry < kEntries; ++entry) {
      found |= slots[entry] & -static_cast<uint32_t>(keys[entry] == key);
    }
    return found;
  }
};

// From a key to its slot. The caller keeps some entries free, and does one kind of call at a time.
struct KeyIndex {
  KeyBucket* buckets = nullptr;
  int64_t size = 0;

  WHOLESTORE_HD int64_t home(int64_t key) const { return home_of_key(key, size); }
  WHOLESTORE_HD int64_t next(int64_t bucket) const { return bucket + 1 < size ? bucket + 1 : 0; }

  // The slot, or -1. `bucket` is the key's home, or one that it has passed on the way.
  WHOLESTORE_HD int64_t find(int64_t key, int64_t bucket) const {
    for (int64_t left = size; left > 0; --left, bucket = next(bucket)) {
      const KeyBucket at = buckets[bucket];  // which a GPU reads in wide loads
      const uint32_t found = at.match(key);
      if (found != 0 || at.passed == 0) return int64_t{found} - 1;
    }
    return -1;
  }

  // For a key that is not there.
  template <class Words>
  WHOLESTORE_HD void insert(int64_t key, int64_t bucket, int64_t slot, Words words) const {
    for (int64_t left = size; left > 0; --left, bucket = next(bucket)) {
      KeyBucket& at = buckets[bucket];
      for (int entry = 0; entry < KeyBucket::kEntries; ++entry) {
        if (words.claim(&at.slots[entry], static_cast<uint32_t>(slot + 1)) != 0) continue;
        at.keys[entry] = key;
        return;
      }
      words.add(&at.passed, 1);
    }
  }

  // For a key that is there.
  template <class Words>
  WHOLESTORE_HD void erase(int64_t key, int64_t bucket, Words words) const {
    for (int64_t left = size; left > 0; --left, bucket = next(bucket)) {
      KeyBucket& at = buckets[bucket];
      for (int entry = 0; entry < KeyBucket::kEntries; ++entry) {
        if (at.keys[entry] != key || at.slots[entry] == 0) continue;
        at.slots[entry] = 0;
        return;
      }
      words.add(&at.passed, ~0u);
    }
  }
};

// The indexes of all ranks, as one that maps them sees them. Rank r's slots begin at r * kSlots.
struct KeyDirectory {
  static constexpr int64_t kSlots = int64_t{1} << 31;

  const KeyIndex* indexes = nullptr;
  int64_t ranks = 0;

  struct Place {
    int64_t owner, home;
  };

  WHOLESTORE_HD Place place(int64_t key) const {
    const int64_t owner = owner_of_key(key, ranks);
    return {owner, indexes[owner].home(key)};
  }

  // The slot among those of all ranks, or -1.
  WHOLESTORE_HD int64_t find(int64_t key, Place place) const {
    const int64_t slot = indexes[place.owner].find(key, place.home);
    return slot < 0 ? slot : place.owner * kSlots + slot;
  }
};

// Gives each key of a call a small id, so that it can be routed as any other: its owner times
// `share`, plus the position at which the call first has that key.
struct KeyNumbering {
  IdView keys;
  int64_t ranks = 1, share = 0;
  int64_t* ids = nullptr;

  WHOLESTORE_HD int64_t cell_count() const { return 2 * keys.count + 1; }
  WHOLESTORE_HD int64_t home(int64_t key) const { return home_of_key(key, cell_count()); }

  // Cells begin as zeros. Returns the one that equal keys share, which ends as one more than their
  // first position.
  template <class Words>
  WHOLESTORE_HD int64_t meet(uint32_t* cells, int64_t position, int64_t cell, Words words) const {
    const auto own = static_cast<uint32_t>(position + 1);
    for (;; cell = cell + 1 < cell_count() ? cell + 1 : 0) {
      const uint32_t held = words.claim(cells + cell, own);
      if (held == 0) return cell;
      if (keys[held - 1] != keys[position]) continue;
      if (own < held) words.lower(cells + cell, own);
      return cell;
    }
  }

  WHOLESTORE_HD void write_id(int64_t position, uint32_t cell_value) const {
    ids[position] = owner_of_key(keys[position], ranks) * share + cell_value - 1;
  }
};

}  // namespace wholestore
