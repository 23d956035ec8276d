#include "backends.hpp"

namespace wholestore::test {

TEST_CASE("a cache gives the table's rows while ids compete for its slots") {
  on_each_backend([](Backend& backend) {
    for (const auto& [sets, ways] : {std::pair{1, 3}, {5, CacheView::kWays}}) {
      constexpr int64_t kRows = 600, kWidth = 3, kIds = 700;
      std::vector<int32_t> values(kRows * kWidth), cached(sets * ways * kWidth);
      std::vector<unsigned long long> entries(sets * ways);
      std::vector<uint64_t> sketch(sets * 32);
      const std::vector<int64_t> near{10, 20};
      const TableView table = table_of(values, kWidth, Element::i32);
      CacheView cache{sets,
                      ways,
                      entries.data(),
                      reinterpret_cast<uint8_t*>(sketch.data()),
                      table_of(cached, kWidth, Element::i32),
                      1,
                      kRows,
                      near.data(),
                      2};
      int64_t hits = 0;
      for (int round = 0; round < 12; ++round) {
        if (round % 4 == 0) {
          for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = i + round;
          backend.age_cache(cache, {.halve = true, .expire = true}, {});
        }
        std::vector<int64_t> ids = random_values(kIds, kRows, round), misses(kIds);
        for (int64_t& id : ids) id = id * id / kRows;
        std::vector<int32_t> slots(kIds), wanted(kIds), out(kIds * kWidth, -1);
        const CacheProbe probe{view_of(ids), slots.data(), misses.data(), wanted.data()};
        const DenseRows rows{bytes_of(out), Element::i32};
        backend.probe_cache(cache, probe, {});
        backend.gather(cache.rows, {slots.data(), kIds, false}, rows, {.absent = true}, {});
        backend.gather(table, view_of(misses), rows, {.absent = true}, {});
        backend.fill_cache(cache, probe, rows.data, 0, {});
        for (int64_t i = 0; i < kIds; ++i) {
          REQUIRE(out[i * kWidth + 2] == values[ids[i] * kWidth + 2]);
          REQUIRE((slots[i] == kAbsent || ids[i] < 10 || ids[i] >= 20));
          hits += slots[i] >= 0;
        }
      }
      CHECK(hits > 200);
    }
  });
}

}  // namespace wholestore::test
