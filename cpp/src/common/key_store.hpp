#pragma once

#include <span>

#include "common/keys.hpp"

// Admitting and evicting the keys of any number of tables. A survey tells the host how many keys
// each store would add and drop. The host decides how many it may, and a change does that.

namespace wholestore {

// What lies at a key's slot in one of its table's arrays: the rows, or an optimizer's state.
struct KeyColumn {
  std::byte* rows = nullptr;
  int64_t row_bytes = 0;
  Element element = Element::bytes;
  float deviation = 0;   // of a new row's normal numbers. With 0 it is full of `pattern`
  uint64_t pattern = 0;  // eight bytes
};

// A key's usage is the clock of its last use, above the count of its uses.
struct KeyUsage {
  static constexpr int kUseBits = 23;
  static constexpr int64_t kMostUses = (int64_t{1} << kUseBits) - 1;

  int64_t number;

  WHOLESTORE_HD int64_t last_use() const { return number >> kUseBits; }
  WHOLESTORE_HD int64_t uses() const { return number & kMostUses; }

  WHOLESTORE_HD static KeyUsage of(int64_t clock, int64_t uses) {
    return {clock << kUseBits | (uses < kMostUses ? uses : kMostUses)};
  }
};

// One rank's keys of a table, or those that wait for admission to it. Its slots have no gaps.
struct KeyStore {
  KeyShard shard;
  int64_t* keys = nullptr;   // by slot
  int64_t* usage = nullptr;  // by slot, where keys may be evicted
  int64_t count = 0;
  int64_t clock = 0;        // of this call
  int64_t spared_from = 0;  // a key that was used at this clock or later is not evicted
  int64_t step_began = 0;   // a key that waits is counted once from this clock on
  int64_t admit_after = 1;
  uint64_t seed = 0;
  int32_t waiting = -1;  // the store of the keys that wait for admission to this one
  int32_t first_column = 0, columns = 0;
  bool by_uses = false;  // whether the least used keys go first, and not the longest unused

  // What a change does. Its lists hold the keys to add and the slots to drop.
  int64_t first_added = 0, added = 0, first_dropped = 0, dropped = 0, evicted = 0;
  uint64_t sample_step = 0;  // from one slot that may be evicted to the next, in 2^-32 slots
  int64_t sample_start = 0;
  int64_t first_aged = 0;  // the slots whose counts are halved begin here

  WHOLESTORE_HD int64_t size_after() const { return count + added - dropped - evicted; }
};

enum class KeyUse : int32_t {
  train,   // new keys are added once they have waited, except the padding key
  write,   // new keys are added
  hold,    // nothing is added, and keys are spared without counting a use
  remove,  // keys are dropped
};

// It changes no key and no row, only the usage.
struct KeySurvey {
  enum Counter { kUses, kSpared, kToAdd, kToDrop, kTooRare, kCounters };

  const KeyStore* stores = nullptr;
  int64_t store_count = 0;
  KeyBatch batch;
  KeyUse use = KeyUse::train;
  // For each position its slot, and afterwards the key to add or the slot to drop. Where keys wait,
  // these two have a second half for their stores.
  int64_t* items = nullptr;
  uint32_t* lists = nullptr;  // twice the item's store, plus one to drop it; or past all stores
  bool keys_wait = false;
  // By stripe, store and counter. The stripes keep a GPU's threads off each other's words.
  unsigned long long* tallies = nullptr;
  int64_t stripes = 1;  // a power of two
};

// So many items for each store, numbered one store after another.
struct StoreSpans {
  const int64_t* firsts = nullptr;  // and then the total
  int64_t stores = 0, total = 0;
};

// New keys take the slots that others leave, and the last keys move into any that are left over.
struct KeyChange {
  static constexpr int kScoreBits = 48;

  const KeyStore* stores = nullptr;
  const KeyColumn* columns = nullptr;
  const int64_t* items = nullptr;
  const uint32_t* lists = nullptr;  // a survey's, or null if the items are in order
  int64_t item_count = 0;
  StoreSpans aged, sampled, added;
  StoreSpans gaps;          // that dropped and evicted keys leave
  StoreSpans tails;         // the slots that a store no longer has afterwards
  int64_t* keys = nullptr;  // unless null, gets the key of each gap, and then each added one
};

// Divides `total` in proportion to the limits, whose sum is at least that.
void share_out(int64_t total, std::span<const int64_t> limits, std::span<int64_t> shares);

}  // namespace wholestore
