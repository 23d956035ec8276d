#pragma once

#include "common/execution.hpp"
#include "cpu/simd.hpp"

namespace wholestore::cpu {

inline void add_to(const Tally& tally, Tally::Counter counter, int64_t amount) {
  if (tally.counters != nullptr)
    __atomic_fetch_add(tally.counters + counter, amount, __ATOMIC_RELAXED);
}

// For ids that have been checked.
inline void count_rows(InstructionSet set, IdView ids, const Tally tally) {
  if (tally.counters == nullptr) return;
  const auto count = [&](const auto* values) {
    int64_t own = 0, moved = 0;
    for (int64_t i = 0; i < ids.count; ++i) {
      own += tally.owns(values[i]);
      moved += values[i] >= 0;
    }
    add_to(tally, Tally::kOwnRows, own);
    add_to(tally, Tally::kOtherRows, moved - own);
  };
  with_instruction_set(set, [&](auto) {
    ids.wide ? count(static_cast<const int64_t*>(ids.data))
             : count(static_cast<const int32_t*>(ids.data));
  });
}

}  // namespace wholestore::cpu
