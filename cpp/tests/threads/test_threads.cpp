// Run under ThreadSanitizer, without the emulator, whose fibers it cannot follow.

#include <doctest/doctest.h>

#include <atomic>
#include <numeric>
#include <thread>
#include <vector>

#include "common/backend.hpp"
#include "cpu/buffer_pool.hpp"
#include "cpu/thread_pool.hpp"

namespace wholestore {
namespace {

template <class Body>
void on_three_threads(Body body) {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 3; ++caller) callers.emplace_back(body, caller);
}

TEST_CASE("callers that compete for the pool each get every task run once") {
  std::atomic<int> wrong = 0;
  on_three_threads([&](int caller) {
    for (int round = 0; round < 500; ++round) {
      std::vector<int> runs(1 + round % 17);
      cpu::run_tasks(2 + (round + caller) % 4, runs.size(), [&](int64_t task) { ++runs[task]; });
      for (const int count : runs) wrong += count != 1;
    }
  });
  CHECK(wrong == 0);
}

TEST_CASE("threaded gathers and sums of repeated ids share no row") {
  constexpr int64_t kRows = 100, kIds = 40000;
  std::atomic<int> wrong = 0;
  std::vector<unsigned long long> counters(Tally::kStripeWords);
  on_three_threads([&](int) {
    std::vector<int64_t> rows(kRows), ids(kIds), ones(kIds, 1);
    for (int64_t i = 0; i < kIds; ++i) ids[i] = i % kRows;
    TableView table;
    table.rows = kRows, table.row_bytes = 8, table.element = Element::i64;
    table.base = reinterpret_cast<std::byte*>(rows.data());
    const Execution execution{.threads = 4, .tally = {counters.data(), 0, kRows}};
    for (int round = 1; round <= 10; ++round) {
      const IdView view{ids.data(), kIds};
      cpu_backend().scatter_add(table, view, reinterpret_cast<std::byte*>(ones.data()), execution);
      const auto buffer = round % 2 ? cpu::new_buffer(8 * kIds) : cpu::reuse_buffer(8 * kIds);
      if (buffer == nullptr) continue;
      const auto* out = static_cast<int64_t*>(buffer.get());
      cpu_backend().gather(table, view, {static_cast<std::byte*>(buffer.get()), Element::i64}, {},
                           execution);
      wrong += std::accumulate(out, out + kIds, int64_t{0}) != round * kIds * (kIds / kRows);
    }
  });
  CHECK(wrong == 0);
  CHECK(counters[Tally::kOwnRows] >= 3 * 15 * kIds);
}

}  // namespace
}  // namespace wholestore
