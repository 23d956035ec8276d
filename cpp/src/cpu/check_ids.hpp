#pragma once

#include <optional>

#include "common/error.hpp"
#include "common/views.hpp"
#include "cpu/simd.hpp"

namespace wholestore::cpu {

template <class Id>
std::optional<int64_t> find_bad_id(const Id* ids, int64_t count, int64_t rows, Skips skips) {
  const int64_t lowest = skips.negative ? INT64_MIN : 0,
                excused = skips.absent ? kAbsent : INT64_MAX;
  const auto bad = [&](int64_t id) { return ((id < lowest) & (id != excused)) | (id >= rows); };
  // A loop without an exit vectorises.
  int64_t any = 0;
  for (int64_t i = 0; i < count; ++i) any |= bad(ids[i]);
  for (int64_t i = 0; any && i < count; ++i) {
    if (bad(ids[i])) return ids[i];
  }
  return std::nullopt;
}

inline std::optional<int64_t> find_bad_id(InstructionSet set, IdView ids, int64_t rows,
                                          Skips skips) {
  std::optional<int64_t> bad;
  with_instruction_set(set, [&](auto) {
    bad = ids.wide ? find_bad_id(static_cast<const int64_t*>(ids.data), ids.count, rows, skips)
                   : find_bad_id(static_cast<const int32_t*>(ids.data), ids.count, rows, skips);
  });
  return bad;
}

inline void check_ids(InstructionSet set, IdView ids, int64_t rows, Skips skips = {}) {
  if (const auto bad = find_bad_id(set, ids, rows, skips)) throw_bad_id(*bad, rows);
}

}  // namespace wholestore::cpu
