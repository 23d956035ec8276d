#pragma once

#include "common/views.hpp"

// A counting sort of edges by target, for the targets [first_node, first_node + nodes). Edges may
// come in several parts, and keep their order. Edges to other targets are passed over.

namespace wholestore::cpu {

struct NodeRange {
  int64_t first_node = 0;
  int64_t nodes = 0;
};

// int32 or int64 values.
struct IdArray {
  void* data = nullptr;
  int64_t count = 0;
  bool wide = true;

  void set(int64_t index, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[index] = value;
    } else {
      static_cast<int32_t*>(data)[index] = static_cast<int32_t>(value);
    }
  }
};

// Adds each target's edges to its entry in `degrees`.
void count_edges(NodeRange range, IdView targets, int64_t* degrees);

// Puts each edge at its target's cursor, and advances that. Edges are numbered from `first_id`.
void place_edges(NodeRange range, IdView sources, IdView targets, int64_t first_id,
                 int64_t* cursors, IdArray columns, IdArray edge_ids);

}  // namespace wholestore::cpu
