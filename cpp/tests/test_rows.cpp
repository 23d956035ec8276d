#include <algorithm>
#include <map>

#include "backends.hpp"
#include "wide_rows_check.hpp"

using namespace wholestore;
using namespace wholestore::test;

namespace {

std::vector<uint8_t> random_bytes(int64_t count, uint64_t seed) {
  const auto values = random_values(count, 256, seed);
  return {values.begin(), values.end()};
}

}  // namespace

TEST_CASE("gather and scatter move rows of any width, and the last duplicate wins") {
  on_each_backend([](Backend& backend) {
    for (const int64_t width : {1, 2, 3, 4, 8, 15, 16, 24, 65, 128, 400, 1031, 20000}) {
      CAPTURE(width);
      auto rows = random_bytes(97 * width, 1), expected = rows;
      const TableView table = table_of(rows, width, Element::bytes);
      const auto ids = random_values(3 + 30000 / width, table.rows);
      auto values = random_bytes(ids.size() * width, 2), gathered = values;

      backend.gather(table, view_of(ids), {bytes_of(gathered)}, {}, {});
      bool same = true;
      for (size_t i = 0; i < ids.size(); ++i) {
        same &= memcmp(&gathered[i * width], &rows[ids[i] * width], width) == 0;
      }
      REQUIRE(same);

      for (size_t i = 0; i < ids.size(); ++i) {
        memcpy(&expected[ids[i] * width], &values[i * width], width);
      }
      with_workspace([&](const Execution& execution) {
        return backend.scatter(table, view_of(ids), {bytes_of(values)}, false, execution);
      });
      REQUIRE(rows == expected);
    }
  });
}

TEST_CASE("results too large for the cache are streamed without touching a byte more") {
  for (const int64_t width : {16, 17, 400, 512, 2501}) {
    auto rows = random_bytes(50 * width, 1);
    auto ids = random_values((9 << 20) / width, 50);
    ids[5] = ids.back() = -1;
    std::vector<uint8_t> expected(ids.size() * width);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] >= 0) memcpy(&expected[i * width], &rows[ids[i] * width], width);
    }
    const TableView table = table_of(rows, width, Element::bytes);
    for (const cpu::InstructionSet set : instruction_sets()) {
      std::vector<uint8_t> out(expected.size(), 1);
      cpu::CpuBackend(set).gather(table, view_of(ids), {bytes_of(out)}, {.negative = true},
                                  {.threads = 3});
      CHECK((out == expected));
    }
  }
}

TEST_CASE("each loop for wide rows copies every width at every alignment") {
  for (const cpu::InstructionSet set : instruction_sets()) {
    CAPTURE(set);
    if (cpu::has_avx2(set)) CHECK(first_miscopied_width(set) == 0);
  }
}

TEST_CASE("scatter_add adds equal ids in order") {
  on_each_backend([](Backend& backend) {
    for (const int64_t width : {1, 6, 20}) {
      std::vector<float> rows(31 * width), expected = rows, values;
      const auto ids = random_values(9000, 31);
      for (const int64_t value : random_values(ids.size() * width, 1 << 30)) {
        values.push_back(value * 1e-3f);
      }
      for (size_t i = 0; i < values.size(); ++i)
        expected[ids[i / width] * width + i % width] += values[i];
      with_workspace([&](const Execution& execution) {
        return backend.scatter_add(table_of(rows, width, Element::f32), view_of(ids),
                                   bytes_of(values), execution);
      });
      CHECK(rows == expected);
    }
  });
}

TEST_CASE("a bad id is reported, and touches no memory") {
  on_each_backend([](Backend& backend) {
    std::vector<float> rows(8, 1), out(4);
    const TableView table = table_of(rows, 4, Element::f32);
    const std::vector<int64_t> ids = {2};
    const auto gather = [&] {
      backend.gather(table, view_of(ids), {bytes_of(out), Element::f32}, {.negative = true}, {});
      backend.raise_deferred();
    };
    CHECK_THROWS_WITH(gather(), "id 2 is out of range for 2 rows; valid ids are 0 to 1");
    CHECK_NOTHROW(backend.raise_deferred());
  });
}

TEST_CASE("a route numbers distinct ids by owner, with the caller's own last") {
  on_each_backend([](Backend& backend) {
    for (const auto& [rows, count] :
         {std::pair{int64_t{1000}, 0}, {1000, 90}, {1000, 5000}, {int64_t{1} << 48, 70000}}) {
      const std::vector<int64_t> bounds = {0, rows / 10, rows / 10, rows / 2, rows};
      Routing routing;
      routing.partition.shards = 4;
      routing.partition.starts = bounds.data();
      routing.rows = rows;
      routing.own_first = bounds[2];
      routing.own_end = bounds[3];
      auto ids = random_values(count, rows);
      if (count > 0) ids[7] = -3;

      std::map<std::pair<bool, int64_t>, std::vector<int32_t>> groups;
      for (int32_t i = 0; i < count; ++i) {
        if (ids[i] >= 0) groups[{ids[i] >= bounds[2] && ids[i] < bounds[3], ids[i]}].push_back(i);
      }
      std::vector<int64_t> shard_rows(count), summary(7, -1), expected_summary(7);
      std::vector<int32_t> slots(count), order(count), starts(count + 1);
      const Route route{shard_rows.data(), slots.data(), order.data(), starts.data(),
                        summary.data()};
      with_workspace([&](const Execution& execution) {
        return backend.route(routing, view_of(ids), {.negative = true}, route, execution);
      });

      bool right = count == 0 || slots[7] == -1;
      int32_t slot = 0;
      for (const auto& [key, positions] : groups) {
        const auto owner = std::ranges::upper_bound(bounds, key.second) - bounds.begin() - 1;
        ++expected_summary[Route::kFirstOwner + owner];
        right &= shard_rows[slot] == key.second - bounds[owner];
        right &= std::vector(order.begin() + starts[slot], order.begin() + starts[slot + 1]) ==
                 positions;
        for (const int32_t position : positions) right &= slots[position] == slot;
        ++slot;
      }
      expected_summary[Route::kDistinct] = slot;
      CHECK(right);
      CHECK(summary == expected_summary);
    }
  });
}
