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
  WHOLESTORE_HD void assign(int64_t key, int64_t bucket, int64_t slot) const {
    for (int64_t left = size; left > 0; --left, bucket = next(bucket)) {
      KeyBucket& at = buckets[bucket];
      for (int entry = 0; entry < KeyBucket::kEntries; ++entry) {
        if (at.keys[entry] != key || at.slots[entry] == 0) continue;
        at.slots[entry] = static_cast<uint32_t>(slot + 1);
        return;
      }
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

// The keys of a call to several tables, each with its table's place in the caller's set.
struct KeyBatch {
  IdView keys;
  const int32_t* places = nullptr;   // ~place where the key takes no gradient. Null for one table
  const int32_t* members = nullptr;  // each place's table in this call, or -1. Null for the same
  bool trained_only = false;         // whether the keys that take no gradient are left out
  bool paired = false;  // whether each key is followed by its place, as when they have travelled

  WHOLESTORE_HD int64_t key(int64_t position) const { return keys[position << paired]; }

  // Or -1.
  WHOLESTORE_HD int32_t table(int64_t position) const {
    int32_t place = places != nullptr ? places[position] : 0;
    if (paired) place = static_cast<int32_t>(keys[2 * position + 1]);
    if (place < 0) {
      if (trained_only) return -1;
      place = ~place;
    }
    return members != nullptr ? members[place] : place;
  }
};

// One rank's keys of one table. Every field is an int64, since Python writes these.
struct KeyShard {
  KeyIndex index;
  int64_t first_slot = 0;
  int64_t has_padding = 0, padding = 0;  // a key that takes no gradient

  WHOLESTORE_HD bool pads(int64_t key) const { return (has_padding != 0) & (key == padding); }
};

// Gives each key its slot, or -1. `slots` may be the keys' own memory.
struct KeyFinding {
  const KeyShard* shards = nullptr;  // by table, and then by rank
  int64_t ranks = 1;
  KeyBatch batch;
  int64_t* slots = nullptr;

  // Null for a key that is left out, or whose owner has no keys.
  WHOLESTORE_HD const KeyShard* shard_of(int64_t position, int64_t key) const {
    const int32_t table = batch.table(position);
    if (table < 0) return nullptr;
    const KeyShard* shard = shards + table * ranks + (ranks > 1 ? owner_of_key(key, ranks) : 0);
    return shard->index.size == 0 || (batch.trained_only && shard->pads(key)) ? nullptr : shard;
  }
};

// Finds where a batch first has each key of each table. The cells begin as zeros.
struct FirstPositions {
  KeyBatch batch;
  uint32_t* cells = nullptr;

  WHOLESTORE_HD int64_t cell_count() const { return 2 * batch.keys.count + 1; }

  WHOLESTORE_HD int64_t home(int64_t position, int32_t table) const {
    return multiply_high(derive(batch.key(position), table), static_cast<uint64_t>(cell_count()));
  }

  // Returns the cell that equal keys share.
  template <class Words>
  WHOLESTORE_HD int64_t meet(int64_t position, int32_t table, Words words) const {
    const auto own = static_cast<uint32_t>(position + 1);
    for (int64_t cell = home(position, table);; cell = cell + 1 < cell_count() ? cell + 1 : 0) {
      const uint32_t held = words.claim(cells + cell, own);
      if (held == 0) return cell;
      if (batch.key(held - 1) != batch.key(position) || batch.table(held - 1) != table) continue;
      if (own < held) words.lower(cells + cell, own);
      return cell;
    }
  }

  // Once all keys have met.
  WHOLESTORE_HD int64_t first(int64_t cell) const { return int64_t{cells[cell]} - 1; }
};

// Gives each key of a call a small id, so that it can be routed as any other, or -1 if it is left
// out. Its low `bits` are the position at which the call first has that key. Above them is its
// piece: its owner times `tables`, plus its table.
struct KeyNumbering {
  KeyBatch batch;
  int64_t ranks = 1, tables = 1, bits = 0;
  int64_t* ids = nullptr;
};

// After a route of such ids, writes the key of each distinct one, and its table if there are
// several.
struct KeyListing {
  KeyNumbering numbering;
  const int32_t *order = nullptr, *starts = nullptr;  // the route's
  const int64_t* distinct = nullptr;
  int64_t* out = nullptr;
  unsigned long long* counts = nullptr;  // to which each piece adds its distinct keys, unless null
};

}  // namespace wholestore
