#pragma once

#include "common/views.hpp"

namespace wholestore {

// A table that is stacked with others. A rank's stacked shard holds its rows of the first table,
// then of the second, and so on.
struct StackedTable {
  static constexpr int64_t kOutOfRange = INT64_MAX;

  PartitionView partition;
  const int64_t* shifts = nullptr;  // for each shard, from an id of the table to the stacked id

  WHOLESTORE_HD int64_t rows() const { return partition.starts[partition.shards]; }
  WHOLESTORE_HD int64_t stacked(int64_t id) const { return id + shifts[partition.owner(id)]; }
};

// The ids of one lookup in one table. Negative ones are left out.
struct StackedLookup : StackedTable {
  IdView ids;

  WHOLESTORE_HD int64_t stacked(int64_t id) const {
    if (id < 0) return -1;
    return id < rows() ? StackedTable::stacked(id) : kOutOfRange;
  }
};

// The ids of a set's lookup, each with its table's number as in IdLabels.
struct LabelledIds {
  const int64_t* ids = nullptr;
  const int32_t* table_of = nullptr;
  int64_t count = 0;
  const StackedTable* tables = nullptr;  // on the processor; those of other stacks have no shifts
  bool with_padding = false;

  // Null for an id that is left out.
  WHOLESTORE_HD const StackedTable* table(int64_t position) const {
    const int32_t label = table_of[position];
    if (label < 0 && !with_padding) return nullptr;
    const StackedTable* table = tables + (label < 0 ? ~label : label);
    return table->shifts != nullptr ? table : nullptr;
  }
};

}  // namespace wholestore
