#include <doctest/doctest.h>

#include <atomic>
#include <numeric>
#include <thread>
#include <vector>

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

TEST_CASE("a recycled buffer has one user at a time") {
  constexpr int64_t kCount = 20000;
  std::atomic<int> wrong = 0;
  on_three_threads([&](int caller) {
    for (int round = 0; round < 100; ++round) {
      auto buffer = cpu::reuse_buffer(8 * kCount);
      if (buffer == nullptr) buffer = cpu::new_buffer(8 * kCount);
      auto* values = static_cast<int64_t*>(buffer.get());
      cpu::parallel_for(3, kCount, 64, [&](int64_t begin, int64_t end) {
        std::fill(values + begin, values + end, caller);
      });
      wrong += std::accumulate(values, values + kCount, int64_t{0}) != caller * kCount;
      if (round % 30 == 29) cpu::trim_buffers();
    }
  });
  CHECK(wrong == 0);
}

}  // namespace
}  // namespace wholestore
