#include "cpu/csc.hpp"

#include <algorithm>

#include "common/error.hpp"

namespace wholestore::cpu {
namespace {

constexpr int64_t kBlock = 512;

// The edges of one block whose targets are in range, with their counters prefetched.
struct Block {
  int64_t edges[kBlock], nodes[kBlock];
  int64_t count = 0;

  Block(NodeRange range, IdView targets, int64_t begin, const int64_t* counters) {
    for (int64_t i = begin; i < std::min(begin + kBlock, targets.count); ++i) {
      const uint64_t node = static_cast<uint64_t>(targets[i]) - range.first_node;
      edges[count] = i;
      nodes[count] = node;
      count += node < static_cast<uint64_t>(range.nodes);
    }
    for (int64_t k = 0; k < count; ++k) __builtin_prefetch(counters + nodes[k]);
  }
};

}  // namespace

void count_edges(NodeRange range, IdView targets, int64_t* degrees) {
  for (int64_t begin = 0; begin < targets.count; begin += kBlock) {
    const Block block(range, targets, begin, degrees);
    for (int64_t k = 0; k < block.count; ++k) ++degrees[block.nodes[k]];
  }
}

void place_edges(NodeRange range, IdView sources, IdView targets, int64_t first_id,
                 int64_t* cursors, IdArray columns, IdArray edge_ids) {
  for (int64_t begin = 0; begin < targets.count; begin += kBlock) {
    const Block block(range, targets, begin, cursors);
    int64_t places[kBlock];
    for (int64_t k = 0; k < block.count; ++k) {
      const int64_t place = places[k] = cursors[block.nodes[k]]++;
      if (place >= columns.count) {
        throw Error(Error::Kind::bad_value, "the edges changed while the graph was being built");
      }
      __builtin_prefetch(static_cast<char*>(columns.data) + place * (columns.wide ? 8 : 4));
      __builtin_prefetch(static_cast<char*>(edge_ids.data) + place * (edge_ids.wide ? 8 : 4));
    }
    for (int64_t k = 0; k < block.count; ++k) {
      columns.set(places[k], sources[block.edges[k]]);
      edge_ids.set(places[k], first_id + block.edges[k]);
    }
  }
}

}  // namespace wholestore::cpu
