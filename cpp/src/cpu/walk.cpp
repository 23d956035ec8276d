#include <utility>

#include "common/walking.hpp"
#include "cpu/backend.hpp"
#include "cpu/prefetch.hpp"

// Each step waits for two reads that depend on each other. So many walkers go side by side, and
// one's reads are prefetched while the others take their turns.

namespace wholestore::cpu {
namespace {

constexpr int kLanes = 64;
constexpr int64_t kStepsOfAThread = 1 << 14;

void prefetch_span(const void* first, int64_t bytes) {
  const auto* lines = static_cast<const std::byte*>(first);
  for (int64_t at = 0; at < std::min<int64_t>(bytes, 4 * kCacheLine); at += kCacheLine) {
    prefetch_line(lines + at);
  }
}

void prefetch_node(const Relation& relation, int64_t node) {
  prefetch_line(relation.offsets.row(std::max<int64_t>(node, 0)));
}

// Without a bias, every turn is a step.
void walk_in_step(const Walks& walks, int64_t first, int lanes) {
  Walker walkers[kLanes];
  WalkEdges edges[kLanes];
  const int64_t stride = walks.length + 1;
  int64_t* out = walks.out + first * stride;
  for (int i = 0; i < lanes; ++i) {
    walkers[i] = walks.start(first + i);
    prefetch_node(walks.relation, out[i * stride] = walkers[i].current);
  }
  const auto propose = [&](int i) {
    if (edges[i].degree == 0) return;
    edges[i].sources.data = edges[i].sources.address(edges[i].propose(walkers[i]));
    prefetch_line(edges[i].sources.data);
  };
  for (int64_t step = 1; step < stride; ++step) {
    for (int i = 0; i < lanes; ++i) {
      edges[i].set(walks.relation, walkers[i].current, walks.weighted);
      walks.weighted ? prefetch_span(edges[i].weights, 4 * edges[i].degree) : propose(i);
    }
    for (int i = 0; walks.weighted && i < lanes; ++i) edges[i].weigh(), propose(i);
    for (int i = 0; i < lanes; ++i) {
      const int64_t node = edges[i].degree == 0 ? Walker::kNone : edges[i].sources[0];
      prefetch_node(walks.relation, out[i * stride + step] = walkers[i].current = node);
    }
  }
}

struct Lane {
  Walker walker;
  WalkEdges edges, edges_before;
  const std::byte* proposed;
  int64_t* row;
};

// Lanes wait in a list for each kind of turn, and take the next walk when theirs ends.
void walk_biased(const Walks& walks, int64_t next, int64_t end) {
  Lane lanes[kLanes];
  Lane *arrived[kLanes], *proposing[kLanes], *asking[kLanes];
  int arrivals = 0, proposals = 0;
  const auto arrive = [&](Lane& lane) {
    Walker& walker = lane.walker;
    lane.row[walker.steps] = walker.current;
    if (walker.current == Walker::kNone || walker.steps == walks.length) {
      std::fill(lane.row + walker.steps + 1, lane.row + walks.length + 1, Walker::kNone);
      if (next == end) return;
      walker = walks.start(next);
      *(lane.row = walks.out + next++ * (walks.length + 1)) = walker.current;
    }
    prefetch_node(walks.relation, walker.current);
    arrived[arrivals++] = &lane;
  };
  const auto propose = [&](Lane& lane) {
    prefetch_line(lane.proposed = lane.edges.sources.address(lane.edges.propose(lane.walker)));
    proposing[proposals++] = &lane;
  };
  for (; arrivals < kLanes && next < end; ++next) {
    lanes[arrivals].walker = walks.start(next);
    lanes[arrivals].row = walks.out + next * (walks.length + 1);
    arrive(lanes[arrivals]);
  }
  while (arrivals + proposals > 0) {
    for (int i = 0, count = std::exchange(arrivals, 0); i < count; ++i) {
      Lane& lane = *arrived[i];
      lane.edges_before = lane.edges;
      lane.edges.set(walks.relation, lane.walker.current, walks.weighted);
      lane.edges.weigh();
      if (lane.edges.degree > 0) {
        propose(lane);
      } else {
        lane.walker.move(Walker::kNone), arrive(lane);
      }
    }
    int questions = 0;
    for (int i = 0, count = std::exchange(proposals, 0); i < count; ++i) {
      Lane& lane = *proposing[i];
      const int64_t steps = lane.walker.steps;
      walks.bias.judge(lane.walker, IdColumn{lane.proposed, 0, lane.edges.sources.wide}[0]);
      if (lane.walker.candidate != Walker::kNone) {
        const WalkEdges& before = lane.edges_before;
        prefetch_span(before.sources.data, before.degree * before.sources.stride);
        asking[questions++] = &lane;
      } else {
        lane.walker.steps > steps ? arrive(lane) : propose(lane);
      }
    }
    for (int i = 0; i < questions; ++i) {
      Lane& lane = *asking[i];
      const int64_t steps = lane.walker.steps;
      walks.bias.settle(lane.walker, lane.edges_before);
      lane.walker.steps > steps ? arrive(lane) : propose(lane);
    }
  }
}

}  // namespace

void CpuBackend::walk(const Walks& given, const Execution& execution) {
  const int64_t grain = round_up(ceil_div(kStepsOfAThread, given.length + 1), kLanes);
  for_ranges(execution, given.count, grain, [&](auto, int64_t begin, int64_t end) {
    const Walks walks = given;  // which no store can alias
    if (walks.out == nullptr || walks.length == 0) {
      for (int64_t i = begin; i < end; ++i) walks.run(i);
    } else if (walks.bias.is_flat()) {
      for (int64_t i = begin; i < end; i += kLanes) {
        walk_in_step(walks, i, std::min<int64_t>(kLanes, end - i));
      }
    } else {
      walk_biased(walks, begin, end);
    }
  });
}

}  // namespace wholestore::cpu
