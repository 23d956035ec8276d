#include <map>
#include <numeric>

#include "backends.hpp"

namespace wholestore::test {

TEST_CASE("a nearly full index finds what a map does while keys come and go") {
  on_each_backend([](Backend& backend) {
    std::vector<KeyBucket> buckets(40);
    const KeyIndex index{buckets.data(), std::ssize(buckets)};
    std::vector<int64_t> all{INT64_MIN, INT64_MAX};
    for (int64_t i = -199; i < 199; ++i) all.push_back(i << 32);
    std::map<int64_t, int64_t> held;
    for (int round = 0; round < 30; ++round) {
      std::vector<int64_t> erased, added, slots;
      for (const int64_t i : random_values(150, std::ssize(all), 2 * round)) {
        if (held.erase(all[i]) != 0) erased.push_back(all[i]);
      }
      for (const int64_t i : random_values(300, std::ssize(all), 2 * round + 1)) {
        if (held.size() == 199 || !held.emplace(all[i], 1000 * round + i).second) continue;
        added.push_back(all[i]);
        slots.push_back(1000 * round + i);
      }
      backend.erase_keys(index, view_of(erased), {});
      backend.insert_keys(index, view_of(added), slots.data(), {});
      std::vector<int64_t> found = all;
      backend.find_keys(index, view_of(found), found.data(), {});
      for (size_t i = 0; i < all.size(); ++i) {
        REQUIRE(found[i] == (held.contains(all[i]) ? held[all[i]] : -1));
      }
    }
  });
}

TEST_CASE("a directory finds a key in its owner's index, unless that is empty") {
  on_each_backend([](Backend& backend) {
    std::vector<KeyBucket> buckets(40);
    const KeyIndex indexes[] = {{}, {buckets.data(), std::ssize(buckets)}};
    std::vector<int64_t> keys(100), held, expected;
    std::iota(keys.begin(), keys.end(), -50);
    for (int64_t key : keys) {
      const bool holds = owner_of_key(key, 2) == 1 && key % 3 != 0;
      expected.push_back(holds ? KeyDirectory::kSlots + std::ssize(held) : -1);
      if (holds) held.push_back(key);
    }
    backend.insert_keys(indexes[1], view_of(held), nullptr, {});
    backend.locate_keys({indexes, 2}, view_of(keys), keys.data(), {});
    CHECK(keys == expected);
  });
}

TEST_CASE("equal keys get the number of their owner and of the first of them") {
  on_each_backend([](Backend& backend) {
    std::vector<int64_t> keys = random_values(900, 300), ids(keys.size());
    for (int64_t& key : keys) key -= 150;
    with_workspace([&](const Execution& execution) {
      return backend.number_keys({view_of(keys), 3, 1024, ids.data()}, execution);
    });
    for (size_t i = 0; i < keys.size(); ++i) {
      const int64_t first = std::ranges::find(keys, keys[i]) - keys.begin();
      REQUIRE(ids[i] == owner_of_key(keys[i], 3) * 1024 + first);
    }
  });
}

// The first output of SplitMix64 from the state 0. Saved keys lie with the ranks that this gives.
TEST_CASE("a key's owner is that of released checkpoints") {
  CHECK(owner_of_key(static_cast<int64_t>(0x9e3779b97f4a7c15), 1 << 16) == 0xe220);
}

}  // namespace wholestore::test
