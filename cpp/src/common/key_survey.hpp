#pragma once

#include "common/execution.hpp"
#include "common/key_store.hpp"

// The passes over a call's keys. A backend's `Passes` run each one for all positions, in any
// order, and fetch what `wanted` names ahead of time if that helps.

namespace wholestore::key_passes {

struct Meet {
  FirstPositions firsts;
  int64_t* cells;

  WHOLESTORE_HD const void* wanted(int64_t i) const {
    return firsts.cells + firsts.home(i, firsts.batch.table(i));
  }

  template <class Words>
  WHOLESTORE_HD void operator()(int64_t i, Words words) const {
    const int32_t table = firsts.batch.table(i);
    cells[i] = table < 0 ? -1 : firsts.meet(i, table, words);
  }
};

struct Number {
  FirstPositions firsts;
  KeyNumbering numbering;

  template <class Words>
  WHOLESTORE_HD void operator()(int64_t i, Words) const {
    if (numbering.ids[i] < 0) return;
    const int64_t owner = owner_of_key(firsts.batch.key(i), numbering.ranks);
    const int64_t piece = owner * numbering.tables + firsts.batch.table(i);
    numbering.ids[i] = piece << numbering.bits | firsts.first(numbering.ids[i]);
  }
};

template <class Passes>
size_t number(const KeyNumbering& numbering, const Passes& passes) {
  Workspace workspace(passes.execution);
  FirstPositions firsts{numbering.batch};
  firsts.cells = workspace.take<uint32_t>(firsts.cell_count());
  if (!workspace.fits()) return workspace.needed();
  passes.clear(firsts.cells, firsts.cell_count());
  passes.each(numbering.batch.keys.count, Meet{firsts, numbering.ids});
  passes.each(numbering.batch.keys.count, Number{firsts, numbering});
  return kDone;
}

struct List {
  KeyListing listing;

  WHOLESTORE_HD int64_t position(int64_t n) const { return listing.order[listing.starts[n]]; }

  WHOLESTORE_HD int64_t piece(int64_t n) const {
    if (n < 0 || n >= *listing.distinct) return -1;
    return listing.numbering.ids[position(n)] >> listing.numbering.bits;
  }

  template <class Words>
  WHOLESTORE_HD void operator()(int64_t n, Words words) const {
    const int64_t own = piece(n);
    if (own < 0) return;
    const KeyBatch& batch = listing.numbering.batch;
    const bool pairs = listing.numbering.tables > 1;
    listing.out[n << pairs] = batch.key(position(n));
    if (pairs) listing.out[2 * n + 1] = batch.table(position(n));
    if (listing.counts == nullptr) return;
    // A piece's keys lie side by side, so only its first and its last need to count.
    if (piece(n - 1) != own) words.count(listing.counts + own, -n);
    if (piece(n + 1) != own) words.count(listing.counts + own, n + 1);
  }
};

struct Surveying {
  static constexpr uint32_t kNoCell = ~0u;

  KeySurvey survey;
  FirstPositions firsts;

  template <class Words>
  WHOLESTORE_HD void tally(int64_t i, int32_t store, KeySurvey::Counter counter, Words words,
                           int64_t amount = 1) const {
    const int64_t record = (i & (survey.stripes - 1)) * survey.store_count + store;
    words.count(survey.tallies + record * KeySurvey::kCounters + counter, amount);
  }
};

// Counts one use of each key that has a slot, and lets the others meet.
struct Touch : Surveying {
  WHOLESTORE_HD const void* wanted(int64_t i) const {
    if (survey.items[i] < 0) return nullptr;
    const int64_t* usage = survey.stores[survey.batch.table(i)].usage;
    return usage != nullptr ? usage + survey.items[i] : nullptr;
  }

  template <class Words>
  WHOLESTORE_HD void operator()(int64_t i, Words words) const {
    const int32_t table = survey.batch.table(i);
    uint32_t cell = kNoCell;
    if (table >= 0) {
      const KeyStore& store = survey.stores[table];
      const int64_t slot = survey.items[i];
      if (slot >= 0 && survey.use != KeyUse::remove) {
        if (store.usage != nullptr) touch(i, table, store, slot, words);
      } else if (survey.use == KeyUse::remove ? slot >= 0 : may_add(store, i)) {
        cell = static_cast<uint32_t>(firsts.meet(i, table, words));
      }
    }
    if (survey.use != KeyUse::hold) survey.lists[i] = cell;
  }

  WHOLESTORE_HD bool may_add(const KeyStore& store, int64_t i) const {
    if (survey.use == KeyUse::train) return !store.shard.pads(survey.batch.key(i));
    return survey.use == KeyUse::write;
  }

  // It looks first, so that the many threads with a frequent key do not queue on its word.
  template <class Words>
  WHOLESTORE_HD void touch(int64_t i, int32_t table, const KeyStore& store, int64_t slot,
                           Words words) const {
    const bool counts = survey.use != KeyUse::hold;
    const KeyUsage before{words.read(store.usage + slot)};
    if (counts ? before.last_use() == store.clock : before.last_use() >= store.spared_from) return;
    const KeyUsage after = KeyUsage::of(store.clock, before.uses() + counts);
    if (!words.replace(store.usage + slot, before.number, after.number)) return;
    if (counts && store.by_uses) tally(i, table, KeySurvey::kUses, words);
    if (before.last_use() < store.spared_from) tally(i, table, KeySurvey::kSpared, words);
  }
};

// Puts the first of each key that met into the lists.
struct Sort : Surveying {
  WHOLESTORE_HD const void* wanted(int64_t i) const {
    if (!survey.keys_wait || survey.lists[i] == kNoCell) return nullptr;
    const int32_t waiting = survey.stores[survey.batch.table(i)].waiting;
    if (waiting < 0) return nullptr;
    const KeyIndex& index = survey.stores[waiting].shard.index;
    return index.buckets + index.home(survey.batch.key(i));
  }

  template <class Words>
  WHOLESTORE_HD void operator()(int64_t i, Words words) const {
    const uint32_t cell = survey.lists[i];
    const int64_t second = survey.batch.keys.count + i;
    survey.lists[i] = static_cast<uint32_t>(2 * survey.store_count);
    if (survey.keys_wait) survey.lists[second] = survey.lists[i];
    if (cell == kNoCell || firsts.first(cell) != i) return;
    const int32_t table = survey.batch.table(i);
    const KeyStore& store = survey.stores[table];
    const int64_t key = survey.batch.key(i);
    if (survey.use == KeyUse::remove) {
      const int64_t slot = survey.items[i];
      if (store.usage != nullptr && KeyUsage{store.usage[slot]}.last_use() >= store.spared_from) {
        tally(i, table, KeySurvey::kSpared, words, -1);
      }
      return list(i, table, KeySurvey::kToDrop, slot, words);
    }
    tally(i, table, KeySurvey::kUses, words);
    if (store.waiting < 0 || has_waited(second, store, key, words)) {
      list(i, table, KeySurvey::kToAdd, key, words);
    } else {
      tally(i, table, KeySurvey::kTooRare, words);
    }
  }

  // Counts this step for the key. One that was admitted within a step would take the gradients of
  // the zeros that it had read as.
  template <class Words>
  WHOLESTORE_HD bool has_waited(int64_t item, const KeyStore& store, int64_t key,
                                Words words) const {
    const KeyStore& waiting = survey.stores[store.waiting];
    const int64_t slot = waiting.shard.index.find(key, waiting.shard.index.home(key));
    bool ripe = survey.use == KeyUse::write;
    if (slot < 0) {
      if (!ripe) list(item, store.waiting, KeySurvey::kToAdd, key, words);
      return ripe;
    }
    const KeyUsage before{waiting.usage[slot]};
    const int64_t steps = before.uses() + (!ripe && before.last_use() < store.step_began);
    if (!ripe) {
      waiting.usage[slot] = KeyUsage::of(store.clock, steps).number;
      tally(item, store.waiting, KeySurvey::kSpared, words);
    }
    ripe |= steps >= store.admit_after;
    if (ripe) list(item, store.waiting, KeySurvey::kToDrop, slot, words);
    return ripe;
  }

  template <class Words>
  WHOLESTORE_HD void list(int64_t item, int32_t store, KeySurvey::Counter counter, int64_t value,
                          Words words) const {
    survey.items[item] = value;
    survey.lists[item] = 2 * store + (counter == KeySurvey::kToDrop);
    tally(item, store, counter, words);
  }
};

template <class Passes>
size_t survey(const KeySurvey& survey, const Passes& passes) {
  Workspace workspace(passes.execution);
  FirstPositions firsts{survey.batch};
  const bool lists = survey.use != KeyUse::hold;
  if (lists) firsts.cells = workspace.take<uint32_t>(firsts.cell_count());
  if (!workspace.fits()) return workspace.needed();
  if (lists) passes.clear(firsts.cells, firsts.cell_count());
  passes.each(survey.batch.keys.count, Touch{{survey, firsts}});
  if (lists) passes.each(survey.batch.keys.count, Sort{{survey, firsts}});
  return kDone;
}

}  // namespace wholestore::key_passes
