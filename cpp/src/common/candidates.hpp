#pragma once

#include "common/neighbour_choice.hpp"

namespace wholestore {

// The edges of one type, by target: all of them, or one rank's shard. A node's edges lie together,
// in order of time if they have one. A table that the graph lacks has no `row_bytes`.
struct Relation {
  TableView offsets, sources, edge_ids, weights, times;
  int64_t first_node = 0, first_edge = 0;  // of a shard
  int64_t window = 0;  // if set, a timed request takes only edges that are less than this older
};

// How one node's edges are chosen. It has no padding, so that it is copied as one word.
struct Choice {
  int32_t fanout = -1;
  uint16_t relation = 0;
  uint16_t replace : 1 = false;
  uint16_t weighted : 1 = false;
  uint16_t timed : 1 = false;    // only edges up to the request's time count
  uint16_t latest : 13 = false;  // and of those, only the last `fanout`

  WHOLESTORE_HD Fanout as_fanout() const { return {fanout, replace != 0}; }
};

// All that the holder of a node's edges needs in order to choose among them.
struct Request {
  int64_t node, time;
  RandomState random;  // of this node alone
  Choice choice;
};

// Every `stride`th of some int32 or int64.
struct IdColumn {
  const std::byte* data = nullptr;
  int32_t stride = 0;  // in bytes
  int32_t wide = true;

  WHOLESTORE_HD void set(const TableView& table, const std::byte* first) {
    data = first;
    stride = static_cast<int32_t>(table.row_bytes), wide = table.element == Element::i64;
  }
  WHOLESTORE_HD const std::byte* address(int64_t index) const { return data + index * stride; }
  WHOLESTORE_HD int64_t operator[](int64_t index) const {
    return wide ? *reinterpret_cast<const int64_t*>(address(index))
                : *reinterpret_cast<const int32_t*>(address(index));
  }
};

// The edges among which one request chooses, numbered from 0.
struct Candidates {
  IdColumn sources, edge_ids;
  const float* weights = nullptr;
  const int64_t* times = nullptr;
  int64_t time = 0, window = 0, first = 0, degree = 0;
  RandomState random;
  Choice choice;

  // Reads none of the edges yet. It works in place, since a copy would stall on the fresh fields.
  WHOLESTORE_HD void set(const Relation& relation, const Request& request, int64_t first_edge,
                         int64_t end) {
    time = request.time, window = relation.window, first = first_edge, degree = end - first_edge;
    random.seed = request.random.seed, random.subsequence = request.random.subsequence;
    choice = request.choice;
    const auto column = [&](const TableView& table, bool wanted) {
      return wanted && end > first_edge && table.row_bytes != 0 ? table.row(first_edge) : nullptr;
    };
    sources.set(relation.sources, column(relation.sources, true));
    edge_ids.set(relation.edge_ids, column(relation.edge_ids, true));
    weights = reinterpret_cast<const float*>(column(relation.weights, request.choice.weighted));
    times = reinterpret_cast<const int64_t*>(column(relation.times, request.choice.timed));
  }

  // A node that the relation does not hold has no edges.
  WHOLESTORE_HD void set(const Relation& relation, const Request& request) {
    const auto offset = [&](int64_t at) {
      return *reinterpret_cast<const int64_t*>(relation.offsets.row(at)) - relation.first_edge;
    };
    const int64_t row = request.node - relation.first_node;
    int64_t first_edge = 0, end = 0;
    if (relation.offsets.contains(row)) {
      first_edge = offset(row);
      end = row + 1 < relation.offsets.rows ? offset(row + 1) : relation.sources.rows;
    }
    set(relation, request, first_edge, end);
  }

  WHOLESTORE_HD Fanout fanout() const { return choice.as_fanout(); }

  // Without a table of sources, the edge's place stands for its source.
  WHOLESTORE_HD int64_t source(int64_t edge) const {
    return sources.data == nullptr ? first + edge : sources[edge];
  }

  // Drops the edges that time rules out, and returns the number of picks.
  WHOLESTORE_HD int64_t narrow() {
    if (times != nullptr) {
      const int64_t last = last_not_above(times, degree, time);
      degree = last + (times[last] <= time);
      if (window > 0 && time >= INT64_MIN + window) {
        drop_first(count_below(times, degree, time - window + 1));
      }
      if (choice.latest && choice.fanout >= 0 && degree > choice.fanout) {
        drop_first(degree - choice.fanout);
      }
    }
    if (weights == nullptr) return fanout().picks(degree);
    const int64_t enough = choice.fanout < 0 ? degree : choice.replace ? 1 : choice.fanout;
    int64_t positive = 0;
    for (int64_t edge = 0; edge < degree && positive < enough; ++edge) {
      positive += weights[edge] > 0;
    }
    return fanout().picks(positive);
  }

  // Whether the picks are simply the edges, in order.
  WHOLESTORE_HD bool all_taken() const { return weights == nullptr && fanout().takes_all(degree); }

 private:
  WHOLESTORE_HD void drop_first(int64_t edges) {
    sources.data = sources.address(edges), edge_ids.data = edge_ids.address(edges);
    if (weights != nullptr) weights += edges;
    times += edges, degree -= edges;
  }
};

}  // namespace wholestore
