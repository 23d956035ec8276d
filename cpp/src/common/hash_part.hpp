#pragma once

#include "common/views.hpp"

namespace wholestore {

// One of so many equal parts of the hashes of ids, by which writers take turns at a table.
struct HashPart {
  static constexpr uint32_t kHashes = 1 << 16;

  uint32_t number = 0, parts = 1;

  // Neighbouring narrow rows share a cache line, so they have one hash.
  WHOLESTORE_HD static uint32_t number_of(uint64_t id, uint32_t parts) {
    return (static_cast<uint32_t>(id >> 4) * 0x9e3779b9 >> 16) * uint64_t{parts} / kHashes;
  }

  WHOLESTORE_HD bool has(int64_t id) const { return number_of(id, parts) == number; }
};

}  // namespace wholestore
