#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "common/execution.hpp"
#include "common/frontier.hpp"
#include "common/induced.hpp"

namespace wholestore {

// A batch's nodes of one type, in order of first appearance.
struct NodeList {
  int64_t* nodes = nullptr;   // with room for `capacity`, and one more
  int64_t* groups = nullptr;  // likewise, if set. A node then comes once for each group
  int64_t capacity = 0;       // enough for whatever the edge lists can hold
  int64_t graph_nodes = 0;

  IdView known;  // the list begins with these, which may repeat
  const int64_t* known_groups = nullptr;
  int64_t first_frontier = 0;  // the first hop expands the known nodes from here on

  WHOLESTORE_HD int64_t key(int64_t node, int64_t group) const {
    return group * graph_nodes + node;
  }
};

// A batch's edges of one type.
struct EdgeList {
  int64_t* index = nullptr;  // room for 2 * capacity. Gets all neighbours, and then all centres
  int64_t* ids = nullptr;    // optional
  int64_t capacity = 0;
  int source = 0, target = 0;  // node lists
  HiddenEdges hidden;
};

// One draw of a sample. Its frontier's nodes are those that the hop before added to the target.
struct SampleStep {
  enum Counter { kEdges, kNodes, kWanted, kCounters };  // as in Picks, and the source's new length

  int hop = 0, edge_list = 0;
  Frontier frontier;
};

struct SampleJob {
  std::vector<NodeList> nodes;
  std::vector<EdgeList> edges;
  std::vector<SampleStep> steps;  // in order of hop
  int64_t groups = 1;
  // Written: each step's counters, and then 1 if a known node is out of range.
  int64_t* counts = nullptr;

  int64_t* counters(size_t step) const { return counts + step * SampleStep::kCounters; }
  int64_t* bad_node() const { return counters(steps.size()); }

  // Calls body(step, frontier, picks, nodes of the source so far) for each step. The body writes
  // the step's counters, which later steps read. Returns each edge list's length.
  template <class Body>
  std::vector<Count> walk(const std::vector<int32_t*>& centres, Body&& body) const {
    std::vector<Count> begins, sizes, lengths(edges.size());
    for (const NodeList& list : nodes) {
      begins.push_back({list.first_frontier});
      sizes.push_back({list.known.count});
    }
    std::vector<Count> ends = sizes;
    for (size_t i = 0; i < steps.size(); ++i) {
      if (i > 0 && steps[i].hop != steps[i - 1].hop) begins = ends, ends = sizes;
      const int kind = steps[i].edge_list;
      const EdgeList& list = edges[kind];
      Frontier frontier = steps[i].frontier;
      frontier.nodes = nodes[list.target].nodes;
      frontier.groups = nodes[list.target].groups;
      if (frontier.positions == nullptr) {
        frontier.begin = begins[list.target];
        frontier.end = ends[list.target];
      }
      const Picks picks{.neighbours = list.index,
                        .edge_ids = list.ids,
                        .centres = centres[kind],
                        .start = lengths[kind],
                        .capacity = list.capacity,
                        .end = counters(i) + SampleStep::kEdges,
                        .wanted = counters(i) + SampleStep::kWanted};
      body(i, frontier, picks, sizes[list.source]);
      lengths[kind] = {0, picks.end};
      sizes[list.source] = {0, counters(i) + SampleStep::kNodes};
    }
    return lengths;
  }
};

// Nodes that are to get their positions in a list, which takes in the new ones.
struct Arrivals {
  IdView nodes;  // its count is an upper bound on `end - begin`
  Count begin, end;
  int64_t* positions = nullptr;  // may be the memory of `nodes`
  // If the list has groups, a node's is centre_groups[centres[i]].
  const int32_t* centres = nullptr;
  const int64_t* centre_groups = nullptr;

  WHOLESTORE_HD int64_t group(int64_t at) const {
    return centre_groups == nullptr ? 0 : centre_groups[centres[at]];
  }
};

// Turns frontiers whose counts the host knows into requests, grouped by the rank that owns the
// node.
struct Addressing {
  struct Part {
    Frontier frontier;
    PartitionView owners;
  };

  std::vector<Part> parts;
  int64_t ranks = 0;
  Request* requests = nullptr;
  int64_t* slots = nullptr;   // each item's request, part after part
  int64_t* starts = nullptr;  // each rank's first request, and then their number
};

struct Walks;

// A backend's operations on graphs. None waits for the device.
class Sampling {
 public:
  virtual ~Sampling() = default;

  // For a frontier whose count the host knows.
  virtual size_t draw(const Frontier&, const Picks&, const Execution&) = 0;
  // All hops. An edge list that proves too short shows in the counts, and spoils the result.
  virtual size_t sample(const SampleJob&, const Execution&) = 0;
  virtual size_t address(const Addressing&, const Execution&) = 0;
  // Fills the list with its known nodes and the arrivals, and writes its length to `total`.
  virtual size_t relabel(const NodeList&, const Arrivals&, int64_t* total, const Execution&) = 0;
  // Called twice: to write the offsets, one more than there are items, and then the edges.
  virtual size_t induce(const NodeSets&, const InducedEdges&, const Execution&) = 0;
  virtual void walk(const Walks&, const Execution&) = 0;
};

}  // namespace wholestore
