#pragma once

#include "cpu/wide_rows.hpp"

// It allocates nothing and calls no library, since bare_metal/ runs it without an operating system.

namespace wholestore::test {

// Whether a loop copies some rows, and leaves the bytes around them alone. The table begins
// `skew` bytes into a cache line, and the result `offset` bytes.
inline bool copies_rightly(cpu::WideGather gather, int64_t width, int64_t skew, int64_t offset) {
  constexpr int64_t kRows = 3, kWidest = 1056, kMargin = 128;
  static constexpr int32_t kIds[] = {1, 2, -1, 0, 2, 1};  // the first and last are another thread's
  constexpr int64_t kCount = std::size(kIds);
  alignas(64) static std::byte rows[kRows * kWidest + kMargin], out[kCount * kWidest + kMargin],
      expected[sizeof(out)];
  for (static uint32_t filled = 0; filled < sizeof(rows); ++filled) {
    rows[filled] = static_cast<std::byte>(filled * filled * 0x9e3779b9 >> 24);
  }

  const int64_t used = kCount * width + kMargin;
  memset(out, 0xa5, used), memset(expected, 0xa5, used);
  for (int64_t i = 1; i < kCount - 1; ++i) {
    std::byte* to = expected + offset + i * width;
    kIds[i] < 0 ? memset(to, 0, width) : memcpy(to, rows + skew + kIds[i] * width, width);
  }
  TableView table;
  table.rows = kRows, table.row_bytes = width, table.base = rows + skew;
  gather(table, {kIds, kCount, false}, out + offset, 1, kCount - 1);
  return memcmp(out, expected, used) == 0;
}

// Tries every tail and alignment, on each side of the widths at which the loop changes. Gives 0 if
// all are right.
inline int64_t first_miscopied_width(cpu::InstructionSet set) {
  for (const int64_t first : {257, 385, 449, 993}) {
    for (int64_t width = first; width < first + 64; ++width) {
      for (const bool streaming : {false, true}) {
        const cpu::WideGather gather = cpu::choose_wide_gather(set, width, streaming);
        for (int64_t offset = 0; offset < 64; offset += streaming ? 16 : 1) {
          if (!copies_rightly(gather, width, (offset * 7 + width) % 64, offset)) return width;
        }
      }
    }
  }
  return 0;
}

}  // namespace wholestore::test
