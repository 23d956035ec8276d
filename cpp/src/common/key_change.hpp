#pragma once

#include "common/execution.hpp"
#include "common/key_store.hpp"
#include "common/normal.hpp"

// The passes of a change. A backend's `Passes` run each one for the j-th item of store s, for all
// of them and in any order. A pass over rows is shared among `lanes` threads.

namespace wholestore::key_passes {

struct Changing {
  KeyChange change;
  int32_t* order = nullptr;    // of the items, by list
  uint64_t* scores = nullptr;  // of the sampled slots
  int32_t* sampled = nullptr;  // those slots
  int32_t* victims = nullptr;  // the same, with each store's lowest first
  int32_t* gaps = nullptr;     // the slots that keys leave
  int32_t* holes = nullptr;    // of those, the ones that the store still has afterwards
  int32_t* counts = nullptr;   // of the holes among the gaps, and then of the gaps in the tails

  WHOLESTORE_HD int64_t item(int64_t n) const {
    return change.items[change.lists != nullptr ? order[n] : n];
  }

  WHOLESTORE_HD int64_t added_key(int64_t s, int64_t j) const {
    return item(change.stores[s].first_added + j);
  }

  WHOLESTORE_HD int64_t added_slot(int64_t s, int64_t j) const {
    const KeyStore& store = change.stores[s];
    const int64_t gap_count = store.dropped + store.evicted;
    return j < gap_count ? holes[change.gaps.firsts[s] + j] : store.count + j - gap_count;
  }

  WHOLESTORE_HD int32_t* tail_counts(int64_t s) const {
    return counts + change.gaps.total + change.tails.firsts[s];
  }

  // Where the j-th slot of a tail moves, or -1 if its key has gone.
  WHOLESTORE_HD int64_t target(int64_t s, int64_t j) const {
    const int32_t* gone = tail_counts(s);
    if (gone[j + 1] != gone[j]) return -1;
    return holes[change.gaps.firsts[s] + change.stores[s].added + j - (gone[j] - gone[0])];
  }
};

struct Age : Changing {
  template <class Words>
  WHOLESTORE_HD void operator()(int64_t s, int64_t j, Words) const {
    int64_t& number = change.stores[s].usage[change.stores[s].first_aged + j];
    number -= (KeyUsage{number}.uses() + 1) / 2;
  }
};

// The sample is spread evenly over the slots, since neighbours tend to be of one age.
struct Score : Changing {
  WHOLESTORE_HD int64_t slot(const KeyStore& store, int64_t j) const {
    const int64_t slot = store.sample_start + static_cast<int64_t>(j * store.sample_step >> 32);
    return slot < store.count ? slot : slot - store.count;
  }

  WHOLESTORE_HD const void* wanted(int64_t s, int64_t j) const {
    return change.stores[s].usage + slot(change.stores[s], j);
  }

  template <class Words>
  WHOLESTORE_HD void operator()(int64_t s, int64_t j, Words) const {
    constexpr int kAgeBits = KeyChange::kScoreBits - 1 - KeyUsage::kUseBits;
    constexpr int64_t kMostAge = (int64_t{1} << kAgeBits) - 1;
    const KeyStore& store = change.stores[s];
    const int64_t at = change.sampled.firsts[s] + j, own = slot(store, j);
    const KeyUsage usage{store.usage[own]};
    const int64_t age = store.clock - usage.last_use();
    const int64_t youth = age < 0 ? kMostAge : age < kMostAge ? kMostAge - age : 0;
    const int64_t score = store.by_uses ? usage.uses() << kAgeBits | youth
                                        : youth << KeyUsage::kUseBits | usage.uses();
    const uint64_t spared = usage.last_use() >= store.spared_from;
    scores[at] = (2 * s + spared) << (KeyChange::kScoreBits - 1) | score;
    sampled[at] = static_cast<int32_t>(own);
  }
};

struct FindGap : Changing {
  template <class Words>
  WHOLESTORE_HD void operator()(int64_t s, int64_t j, Words) const {
    const KeyStore& store = change.stores[s];
    const int64_t at = change.gaps.firsts[s] + j;
    const int64_t slot = j < store.dropped ? item(store.first_dropped + j)
                                           : victims[change.sampled.firsts[s] + j - store.dropped];
    gaps[at] = static_cast<int32_t>(slot);
    if (change.keys != nullptr) change.keys[at] = store.keys[slot];
    if (change.tails.total == 0) return;
    (slot < store.size_after() ? counts[at] : tail_counts(s)[slot - store.size_after()]) = 1;
  }
};

struct Erase : Changing {
  WHOLESTORE_HD int64_t key(int64_t s, int64_t j) const {
    return change.stores[s].keys[gaps[change.gaps.firsts[s] + j]];
  }

  WHOLESTORE_HD const void* wanted_first(int64_t s, int64_t j) const {
    return change.stores[s].keys + gaps[change.gaps.firsts[s] + j];
  }

  WHOLESTORE_HD const void* wanted(int64_t s, int64_t j) const {
    const KeyIndex& index = change.stores[s].shard.index;
    return index.buckets + index.home(key(s, j));
  }

  template <class Words>
  WHOLESTORE_HD void operator()(int64_t s, int64_t j, Words words) const {
    const KeyIndex& index = change.stores[s].shard.index;
    index.erase(key(s, j), index.home(key(s, j)), words);
    if (change.tails.total == 0) return;
    const int64_t first = change.gaps.firsts[s], at = first + j;
    if (counts[at + 1] != counts[at]) holes[first + counts[at] - counts[first]] = gaps[at];
  }
};

// Calls visit(a value of the widest type that divides the column's rows, up to 4 bytes).
template <class Visit>
WHOLESTORE_HD void with_word(const KeyColumn& column, Visit&& visit) {
  column.row_bytes % 4 == 0 ? visit(uint32_t{}) : visit(uint8_t{});
}

struct Move : Changing {
  WHOLESTORE_HD void operator()(int64_t s, int64_t j, int lane, int lanes) const {
    const KeyStore& store = change.stores[s];
    const int64_t from = store.size_after() + j, to = target(s, j);
    if (to < 0) return;
    for (int32_t c = 0; c < store.columns; ++c) {
      const KeyColumn column = change.columns[store.first_column + c];
      with_word(column, [&](auto word) {
        using Word = decltype(word);
        const int64_t words = column.row_bytes / sizeof(Word);
        Word* rows = reinterpret_cast<Word*>(column.rows);
        for (int64_t k = lane; k < words; k += lanes) rows[to * words + k] = rows[from * words + k];
      });
    }
    if (lane != 0) return;
    const int64_t key = store.keys[to] = store.keys[from];
    if (store.usage != nullptr) store.usage[to] = store.usage[from];
    store.shard.index.assign(key, store.shard.index.home(key), to);
  }
};

struct Insert : Changing {
  WHOLESTORE_HD const void* wanted(int64_t s, int64_t j) const {
    const KeyIndex& index = change.stores[s].shard.index;
    return index.buckets + index.home(added_key(s, j));
  }

  template <class Words>
  WHOLESTORE_HD void operator()(int64_t s, int64_t j, Words words) const {
    const KeyStore& store = change.stores[s];
    const int64_t key = added_key(s, j), slot = added_slot(s, j);
    store.keys[slot] = key;
    if (store.usage != nullptr) store.usage[slot] = KeyUsage::of(store.clock, 1).number;
    store.shard.index.insert(key, store.shard.index.home(key), slot, words);
    if (change.keys != nullptr) change.keys[change.gaps.total + change.added.firsts[s] + j] = key;
  }
};

struct Fill : Changing {
  template <class T>
  WHOLESTORE_HD static void fill_normal(std::byte* row, const KeyColumn& column, uint64_t row_key,
                                        int lane, int lanes) {
    const NormalRows normal{0, 0, column.deviation};
    const auto width = static_cast<int32_t>(column.row_bytes / sizeof(T));
    for (int32_t k = lane; k < width; k += lanes) {
      reinterpret_cast<T*>(row)[k] = from_float<T>(normal.value(row_key, k));
    }
  }

  WHOLESTORE_HD void operator()(int64_t s, int64_t j, int lane, int lanes) const {
    const KeyStore& store = change.stores[s];
    const int64_t slot = added_slot(s, j);
    const uint64_t row_key = NormalRows{store.seed, added_key(s, j)}.row_key(0);
    for (int32_t c = 0; c < store.columns; ++c) {
      const KeyColumn column = change.columns[store.first_column + c];
      std::byte* row = column.rows + slot * column.row_bytes;
      if (column.deviation == 0) {
        with_word(column, [&](auto word) {
          using Word = decltype(word);
          const int64_t words = column.row_bytes / sizeof(Word);
          for (int64_t k = lane; k < words; k += lanes) {
            reinterpret_cast<Word*>(row)[k] = column.pattern >> (8 * sizeof(Word) * k & 63);
          }
        });
      } else if (column.element == Element::f32) {
        fill_normal<float>(row, column, row_key, lane, lanes);
      } else if (column.element == Element::f16) {
        fill_normal<Half>(row, column, row_key, lane, lanes);
      } else if (column.element == Element::bf16) {
        fill_normal<BFloat16>(row, column, row_key, lane, lanes);
      } else {
        fill_normal<double>(row, column, row_key, lane, lanes);
      }
    }
  }
};

template <class Passes>
size_t change(const KeyChange& change, const Passes& passes) {
  Workspace workspace(passes.execution);
  Changing arrays{change};
  const int64_t listed = change.lists != nullptr ? change.item_count : 0;
  const int64_t counted = change.gaps.total + change.tails.total + 1;
  arrays.order = workspace.take<int32_t>(listed);
  arrays.scores = workspace.take<uint64_t>(change.sampled.total);
  arrays.sampled = workspace.take<int32_t>(change.sampled.total);
  arrays.victims = workspace.take<int32_t>(change.sampled.total);
  arrays.holes = arrays.gaps = workspace.take<int32_t>(change.gaps.total);
  if (change.tails.total > 0) {
    arrays.holes = workspace.take<int32_t>(change.gaps.total);
    arrays.counts = workspace.take<int32_t>(counted);
  }
  const typename Passes::Lists lists(workspace, listed, 2 * change.added.stores);
  const typename Passes::Lowest lowest(workspace, change.sampled);
  const typename Passes::Sums sums(workspace, counted);
  if (!workspace.fits()) return workspace.needed();

  passes.each(change.aged, Age{arrays});
  if (listed > 0) lists.order(change.lists, arrays.order, passes.execution);
  if (change.sampled.total > 0) {
    passes.each(change.sampled, Score{arrays});
    lowest.choose(change.stores, arrays.scores, arrays.sampled, arrays.victims, passes.execution);
  }
  if (change.tails.total > 0) passes.clear(arrays.counts, counted);
  passes.each(change.gaps, FindGap{arrays});
  if (change.tails.total > 0) sums.run(arrays.counts, passes.execution);
  passes.each(change.gaps, Erase{arrays});
  passes.each_row(change.tails, Move{arrays});
  passes.each(change.added, Insert{arrays});
  passes.each_row(change.added, Fill{arrays});
  return kDone;
}

}  // namespace wholestore::key_passes
