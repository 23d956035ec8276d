#pragma once

#include <span>
#include <vector>

#include "common/views.hpp"

// A stable sort of edges by target, in two steps that both stay in the cache. Edges first go to
// the stretch of the finished columns that their bucket of targets will have, in any number of
// parts. Each bucket is then sorted where it lies.

namespace wholestore::cpu {

// Rank r owns the `share` nodes from r * share on, in `per_rank` buckets of 2^shift.
struct Buckets {
  int64_t share = 1;
  int64_t per_rank = 1;
  int shift = 0;  // at most 16
};

// One rank's edges. Values have 4 or 8 bytes.
struct EdgeColumns {
  struct Column {
    void* data = nullptr;
    bool wide = false;
  };

  int64_t count = 0;
  uint16_t* low_bits = nullptr;  // of each target: its place in its bucket
  std::vector<Column> columns;
};

// Adds each target to the count of its bucket, among those of all ranks.
void count_buckets(Buckets, IdView targets, std::span<int64_t> counts);

// Puts each edge at the cursor of its bucket, and advances that. There are values for each column;
// where they are null, they count up from `first_id`.
void place_edges(Buckets, int64_t first_node, IdView targets, std::span<const IdView> values,
                 int64_t first_id, std::span<int64_t> cursors, const EdgeColumns&);

// Sorts the bucket that has the edges [first, end), and writes where those of each node begin.
// `spare` has room for one column of the bucket.
void sort_bucket(const EdgeColumns&, int64_t first, int64_t end, std::span<int64_t> offsets,
                 void* spare);

}  // namespace wholestore::cpu
