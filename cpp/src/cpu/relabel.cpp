#include <bit>

#include "cpu/backend.hpp"
#include "cpu/check_ids.hpp"
#include "cpu/prefetch.hpp"

namespace wholestore::cpu {
namespace {

// Both maps give each node a cell for its position, which starts as -1.

// One cell for every node of the graph.
struct DirectMap {
  int32_t* cells;

  void prefetch(int64_t node) const { prefetch_line(cells + node); }
  int32_t& cell(int64_t node) const { return cells[node]; }
};

// Linear probing, for a graph much larger than the batch.
struct HashMap {
  struct Slot {
    int64_t node;
    int32_t position;
  };

  Slot* slots;
  uint64_t capacity;

  uint64_t home(int64_t node) const { return multiply_high(node * 0x9e3779b97f4a7c15, capacity); }
  void prefetch(int64_t node) const { prefetch_line(slots + home(node)); }

  int32_t& cell(int64_t node) const {
    uint64_t index = home(node);
    while ((slots[index].node != node) & (slots[index].node != -1)) {
      if (++index == capacity) index = 0;
    }
    slots[index].node = node;
    return slots[index].position;
  }
};

template <class Map>
void relabel_with(const Map map, const Relabelling job) {
  constexpr int64_t kAhead = 64;
  // Backwards, so that a repeated seed keeps its first place.
  for (int64_t i = job.known; i-- > 0;) {
    if (i >= kAhead) map.prefetch(job.nodes[i - kAhead]);
    map.cell(job.nodes[i]) = static_cast<int32_t>(i);
  }
  auto total = static_cast<int32_t>(job.known);
  for (int64_t i = 0; i < job.neighbours.count; ++i) {
    if (i + kAhead < job.neighbours.count) map.prefetch(job.neighbours[i + kAhead]);
    const int64_t node = job.neighbours[i];
    int32_t& cell = map.cell(node);
    // Whether a node is new cannot be predicted, so this does not branch on it.
    const int32_t is_new = static_cast<uint32_t>(cell) >> 31;
    const int32_t position = cell + (-is_new & (total + 1));
    job.positions[i] = cell = position;
    job.nodes[total] = node;
    total += is_new;
  }
  *job.total = total;
}

}  // namespace

size_t CpuBackend::relabel(const Relabelling& job, const Execution& execution) {
  const int64_t slots = (job.known + job.neighbours.count) * 2 + 1;
  const size_t direct_bytes = job.graph_nodes * sizeof(int32_t);
  const size_t hash_bytes = slots * sizeof(HashMap::Slot);
  // Clearing memory is so much cheaper than probing that the direct map may be the larger.
  const bool direct = direct_bytes <= 2 * hash_bytes;
  const size_t bytes = direct ? direct_bytes : hash_bytes;
  Workspace workspace(execution);
  std::byte* memory = workspace.take<std::byte>(bytes + 1);
  if (!workspace.fits()) return workspace.needed();

  check_ids(instructions_, {job.nodes, job.known}, job.graph_nodes);
  check_ids(instructions_, job.neighbours, job.graph_nodes);
  memset(memory, 0xff, bytes);
  if (direct) {
    relabel_with(DirectMap{reinterpret_cast<int32_t*>(memory)}, job);
  } else {
    relabel_with(HashMap{reinterpret_cast<HashMap::Slot*>(memory), uint64_t(slots)}, job);
  }
  return kDone;
}

}  // namespace wholestore::cpu
