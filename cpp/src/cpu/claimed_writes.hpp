#pragma once

#include "common/execution.hpp"
#include "cpu/row_claims.hpp"

namespace wholestore::cpu {

// How a write takes turns with those of other processes.
struct Turns {
  RowClaims* claims = nullptr;
  uint32_t table = 0;
  int64_t first_id = 0;  // in the table, of the first of the rows that are written to
  int ranks = 1;
  std::chrono::nanoseconds limit{};    // of each wait
  bool (*is_interrupted)() = nullptr;  // asked during a long wait, on the caller's thread
};

// The CPU backend's `scatter` and `scatter_add`, with each row claimed while it is written. They
// return false if a wait is interrupted or reaches its limit. Only some rows are written then.
bool scatter_in_turns(const TableView&, IdView, DenseRows, const Execution&, const Turns&);
bool add_in_turns(const TableView&, IdView, const std::byte*, const Execution&, const Turns&);

}  // namespace wholestore::cpu
