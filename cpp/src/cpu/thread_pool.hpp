#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "common/views.hpp"

namespace wholestore::cpu {

// Runs task(0) to task(tasks - 1) on up to `threads` threads, the caller's among them. Tasks must
// not throw. While another caller has the pool, they all run on the caller's thread. If the caller
// waits long for the other threads, it calls `meanwhile` now and then.
void run_tasks(int threads, int64_t tasks, const std::function<void(int64_t)>& task,
               const std::function<void()>& meanwhile = {});

// Calls body(begin, end) on ranges that cover [0, count), each starting at a multiple of `grain`.
template <class Body>
void parallel_for(int threads, int64_t count, int64_t grain, Body&& body) {
  if (threads <= 1 || count <= grain) return body(int64_t{0}, count);
  // Several ranges a thread, so that a thread that is descheduled delays little.
  const int64_t step = round_up(ceil_div(count, int64_t{threads} * 8), grain);
  run_tasks(threads, ceil_div(count, step),
            [&](int64_t task) { body(task * step, std::min(count, (task + 1) * step)); });
}

// The fewest rows worth waking a thread for. A multiple of 64 keeps ranges on whole cache lines.
inline int64_t rows_per_task(int64_t row_bytes) {
  return round_up(ceil_div(256 << 10, row_bytes + 64), 64);
}

}  // namespace wholestore::cpu
