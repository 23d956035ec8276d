#include <map>
#include <numeric>

#include "backends.hpp"
#include "common/key_store.hpp"

namespace wholestore::test {
namespace {

std::vector<int64_t> slots_of(Backend& backend, std::span<const KeyShard> shards,
                              std::vector<int64_t> keys) {
  backend.find_keys({shards.data(), std::ssize(shards), {view_of(keys)}, keys.data()}, {});
  return keys;
}

}  // namespace

TEST_CASE("a nearly full store has what a map does while keys come, go and move") {
  on_each_backend([](Backend& backend) {
    std::vector<KeyBucket> buckets(40);
    std::vector<int64_t> keys(199), rows(199), all{INT64_MIN, INT64_MAX};
    for (int64_t i = -199; i < 199; ++i) all.push_back(i << 32);
    KeyStore store;
    store.shard.index = {buckets.data(), std::ssize(buckets)};
    store.keys = keys.data();
    store.columns = 1;
    std::map<int64_t, int64_t> held;  // with the round that added each
    for (uint64_t round = 0; round < 30; ++round) {
      std::vector<int64_t> items;
      for (const int64_t i : random_values(150, std::ssize(all), 2 * round)) {
        if (held.erase(all[i]) != 0) items.push_back(all[i]);
      }
      items = slots_of(backend, {&store.shard, 1}, items);
      store.first_added = store.dropped = std::ssize(items);
      for (const int64_t i : random_values(round % 3 * 200, std::ssize(all), 2 * round + 1)) {
        if (held.size() < 199 && held.emplace(all[i], round).second) items.push_back(all[i]);
      }
      store.added = std::ssize(items) - store.dropped;
      const KeyColumn column{bytes_of(rows), 8, Element::i64, 0, round};
      const int64_t tail = std::max<int64_t>(0, store.dropped - store.added);
      const int64_t firsts[][2] = {{0, store.added}, {0, store.dropped}, {0, tail}};
      KeyChange change;
      change.stores = &store;
      change.columns = &column;
      change.items = items.data();
      change.added = {firsts[0], 1, store.added};
      change.gaps = {firsts[1], 1, store.dropped};
      change.tails = {firsts[2], 1, tail};
      with_workspace([&](const Execution& lent) { return backend.change_keys(change, lent); });
      REQUIRE((store.count = store.size_after()) == std::ssize(held));
      const std::vector<int64_t> found = slots_of(backend, {&store.shard, 1}, all);
      for (size_t i = 0; i < all.size(); ++i) {
        REQUIRE((found[i] >= 0) == held.contains(all[i]));
        if (found[i] < 0) continue;
        REQUIRE(found[i] < store.count);
        REQUIRE(keys[found[i]] == all[i]);
        REQUIRE(rows[found[i]] == held[all[i]]);
      }
    }
  });
}

TEST_CASE("a key is found in its owner's index, unless that is empty") {
  on_each_backend([](Backend& backend) {
    std::vector<KeyBucket> buckets(40);
    const KeyShard shards[] = {{}, {{buckets.data(), std::ssize(buckets)}, 1000}};
    std::vector<int64_t> keys(100), held, expected;
    std::iota(keys.begin(), keys.end(), -50);
    for (int64_t key : keys) {
      const bool holds = owner_of_key(key, 2) == 1 && key % 3 != 0;
      expected.push_back(holds ? 1000 + std::ssize(held) : -1);
      if (holds) held.push_back(key);
    }
    backend.index_keys(shards[1].index, held, 0, {});
    CHECK(slots_of(backend, shards, keys) == expected);
  });
}

TEST_CASE("equal keys of one table get the number of their piece and of the first of them") {
  on_each_backend([](Backend& backend) {
    std::vector<int64_t> keys = random_values(900, 100), ids(keys.size());
    std::vector<int32_t> places(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) places[i] = i % 3;
    const int32_t members[] = {1, -1, 0};
    const KeyNumbering numbering{{view_of(keys), places.data(), members}, 3, 2, 10, ids.data()};
    with_workspace([&](const Execution& lent) { return backend.number_keys(numbering, lent); });
    for (size_t i = 0; i < keys.size(); ++i) {
      int64_t first = i % 3;
      while (keys[first] != keys[i]) first += 3;
      const int64_t piece = owner_of_key(keys[i], 3) * 2 + members[i % 3];
      REQUIRE(ids[i] == (i % 3 == 1 ? -1 : piece * 1024 + first));
    }
  });
}

// The first output of SplitMix64 from the state 0. Saved keys lie with the ranks that this gives.
TEST_CASE("a key's owner is that of released checkpoints") {
  CHECK(owner_of_key(static_cast<int64_t>(0x9e3779b97f4a7c15), 1 << 16) == 0xe220);
}

}  // namespace wholestore::test
