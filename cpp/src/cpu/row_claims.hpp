#pragma once

#include <chrono>
#include <cstdint>

#include "common/hash_part.hpp"

namespace wholestore::cpu {

// Shared memory in which the processes of a host claim the rows that they write, so that no two
// write one row at a time. A claim is for a range of the hashes of one table's ids, so writers of
// the same table still work side by side. It ends if its thread dies.
class RowClaims {
 public:
  static constexpr int kBusy = -1;

  struct Range {
    uint32_t table;
    uint16_t first = 0, last = HashPart::kHashes - 1;
  };

  static Range range_of(uint32_t table, int64_t part, int64_t parts) {
    const auto start = [=](int64_t number) { return ceil_div(number * HashPart::kHashes, parts); };
    return {table, static_cast<uint16_t>(start(part)), static_cast<uint16_t>(start(part + 1) - 1)};
  }

  // The bytes that the claims take at the start of their file.
  static int64_t size();

  // One process `creates` them in an empty file, before any other maps it.
  RowClaims(int descriptor, bool creates);
  RowClaims(const RowClaims&) = delete;
  RowClaims& operator=(const RowClaims&) = delete;
  ~RowClaims();

  // Each returns a seat, which the same thread must `release` before it claims again, or kBusy.
  int try_claim(Range);
  int claim(Range, std::chrono::nanoseconds limit);
  void release(int seat);

 private:
  struct Shared;

  int join_queue(Range);
  int seat_ahead_of(int own);

  Shared* shared_;
};

}  // namespace wholestore::cpu
