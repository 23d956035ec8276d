#pragma once

#include "common/views.hpp"

// The steps of a stable counting sort of edges by target, which may come in several parts. There
// is a counter for each of the nodes [first_node, first_node + nodes).

namespace wholestore::cpu {

struct NodeCounters {
  int64_t* counters = nullptr;
  int64_t first_node = 0;
  int64_t nodes = 0;
};

// Adds one to each target's counter. `places`, unless it is null, gets the values from before.
void advance_counters(NodeCounters, IdView targets, int64_t* places);

}  // namespace wholestore::cpu
