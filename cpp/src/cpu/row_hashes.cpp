#include "cpu/row_hashes.hpp"

#include <algorithm>

#include "cpu/thread_pool.hpp"

namespace wholestore::cpu {
namespace {

// Each step of a row waits for its last, so several rows go side by side.
constexpr int kRowsAtOnce = 8;

template <int kRows>
void hash_together(const RowHashes& job, int64_t first) {
  const int64_t row_bytes = job.row_bytes;
  const std::byte* rows = job.rows + first * row_bytes;
  uint64_t states[kRows];
  std::fill_n(states, kRows, job.seed);
  const auto absorb_next = [&](int64_t at, int64_t bytes) {
    for (int row = 0; row < kRows; ++row) {
      states[row] = absorb(states[row], rows + row * row_bytes + at, bytes);
    }
  };
  int64_t at = 0;
  for (; at + 8 <= row_bytes; at += 8) absorb_next(at, 8);
  if (at < row_bytes) absorb_next(at, row_bytes - at);
  std::copy_n(states, kRows, job.hashes + first);
}

}  // namespace

void hash_rows(const RowHashes& job, int threads) {
  parallel_for(threads, job.count, rows_per_task(job.row_bytes), [&](int64_t row, int64_t end) {
    for (; row + kRowsAtOnce <= end; row += kRowsAtOnce) hash_together<kRowsAtOnce>(job, row);
    for (; row < end; ++row) hash_together<1>(job, row);
  });
}

}  // namespace wholestore::cpu
