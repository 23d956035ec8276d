#include <numeric>
#include <span>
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

// Its edges end at the next offset, which for one node in eight lies in the next cache line.
void prefetch_node(const Relation& relation, int64_t node) {
  const std::byte* offset = relation.offsets.row(std::max<int64_t>(node, 0));
  prefetch_line(offset), prefetch_line(offset + sizeof(int64_t));
}

// For walks that never search the edges of the node before. All lanes take each step together.
void walk_in_step(const Walks& walks, int64_t first, int lanes) {
  Walker walkers[kLanes];
  WalkEdges edges[kLanes];
  const std::byte* proposed[kLanes];
  const int64_t stride = walks.length + 1;
  int64_t* out = walks.out + first * stride;
  for (int i = 0; i < lanes; ++i) {
    walkers[i] = walks.start(first + i);
    prefetch_node(walks.relation, out[i * stride] = walkers[i].current);
  }
  const auto propose = [&](int i) {
    if (edges[i].degree == 0) return;
    prefetch_line(proposed[i] = edges[i].sources.address(edges[i].propose(walkers[i])));
  };
  const auto proposal = [&](int i) {
    return edges[i].degree == 0 ? Walker::kNone
                                : IdColumn{proposed[i], 0, edges[i].sources.wide}[0];
  };
  for (int64_t step = 1; step < stride; ++step) {
    for (int i = 0; i < lanes; ++i) {
      edges[i].set(walks.relation, walkers[i].current, walks.weighted);
      walks.weighted ? prefetch_span(edges[i].weights, 4 * edges[i].degree) : propose(i);
    }
    for (int i = 0; walks.weighted && i < lanes; ++i) edges[i].weigh(), propose(i);
    const auto arrive = [&](int i) {
      prefetch_node(walks.relation, out[i * stride + step] = walkers[i].current);
    };
    if (walks.bias.is_flat()) {
      for (int i = 0; i < lanes; ++i) walkers[i].current = proposal(i), arrive(i);
      continue;
    }
    int waiting[kLanes];
    std::iota(waiting, waiting + lanes, 0);
    for (int count = lanes; count > 0;) {
      for (const int i : std::span(waiting, std::exchange(count, 0))) {
        Walker& walker = walkers[i];
        edges[i].degree == 0 ? walker.move(Walker::kNone) : walks.bias.judge(walker, proposal(i));
        walker.steps == step ? arrive(i) : propose(waiting[count++] = i);
      }
    }
  }
}

// `come_from` for the usual degrees, without the branches that it mispredicts at the list's end.
template <class Simd, class Id>
bool is_among(Simd, const WalkEdges& edges, Id node) {
  using Ids [[gnu::vector_size(Simd::kVectorBytes), gnu::aligned(sizeof(Id)), gnu::may_alias]] = Id;
  constexpr int64_t kInVector = sizeof(Ids) / sizeof(Id), kRun = 4 * kInVector;
  if (edges.degree < kInVector || edges.degree > 256) return edges.come_from(node);
  const auto* sources = reinterpret_cast<const Id*>(edges.sources.data);
  Ids found = {};
  for (int64_t run = 0; run < edges.degree; run += kRun) {
    for (int64_t k = 0; k < kRun; k += kInVector) {
      const int64_t first = std::min(run + k, edges.degree - kInVector);
      found |= *reinterpret_cast<const Ids*>(sources + first) == node;
    }
  }
  Id any = 0;
  for (int k = 0; k < kInVector; ++k) any |= found[k];
  return any != 0;
}

// Takes one walk after another. A step has three turns, each of which prefetches for the next.
struct Lane {
  Walker walker;
  WalkEdges edges, edges_before;
  int64_t proposed = 0;
  int64_t* row = nullptr;  // or null between walks

  void find_edges(const Walks& walks) {
    edges_before = edges;
    edges.set(walks.relation, walker.current, walks.weighted);
    if (walks.weighted) prefetch_span(edges.weights, 4 * edges.degree);
  }

  // The first edges come with the proposed one, since the next step will search them.
  void propose() {
    edges.weigh();
    if (edges.degree == 0) return;
    prefetch_line(edges.sources.address(proposed = edges.propose(walker)));
    const int64_t last = (edges.degree - 1) * edges.sources.stride;
    for (int line = 0; line < 3; ++line) {
      prefetch_line(edges.sources.data + std::min(line * kCacheLine, last));
    }
  }

  void step(auto simd, const WalkBias& bias) {
    if (edges.degree == 0) return walker.move(Walker::kNone);
    for (const int64_t steps = walker.steps;; proposed = edges.propose(walker)) {
      bias.judge(walker, edges.sources[proposed]);
      if (walker.candidate != Walker::kNone) {  // as `WalkBias::settle` does
        const int64_t node = std::exchange(walker.candidate, Walker::kNone);
        const bool near = edges.sources.wide
                              ? is_among(simd, edges_before, node)
                              : is_among(simd, edges_before, static_cast<int32_t>(node));
        if (near == (bias.near > bias.far)) walker.move(node);
      }
      if (walker.steps > steps) return;
    }
  }
};

// The lanes form a ring, in which the three kinds of turn go round one behind the other. That
// spaces the misses evenly.
void walk_in_ring(auto simd, const Walks& walks, int64_t next, int64_t end) {
  constexpr int kRing = 16;  // enough to hide a miss, and more are slower
  // Without weights to wait for, a lane proposes as soon as it has found its edges.
  const int to_find = walks.weighted ? 12 : 8, to_propose = walks.weighted ? 6 : 8;
  Lane lanes[kRing];
  for (uint64_t turn = 0, unfinished = end - next; unfinished > 0; ++turn) {
    if (Lane& lane = lanes[(turn + to_find) % kRing]; lane.row) lane.find_edges(walks);
    if (Lane& lane = lanes[(turn + to_propose) % kRing]; lane.row) lane.propose();
    Lane& lane = lanes[turn % kRing];
    Walker& walker = lane.walker;
    if (lane.row != nullptr) {
      lane.step(simd, walks.bias);
      lane.row[walker.steps] = walker.current;
      if (walker.current == Walker::kNone || walker.steps == walks.length) {
        std::fill(lane.row + walker.steps + 1, lane.row + walks.length + 1, Walker::kNone);
        lane.row = nullptr, --unfinished;
      }
    }
    if (lane.row == nullptr) {
      if (next == end) continue;
      walker = walks.start(next);
      *(lane.row = walks.out + next++ * (walks.length + 1)) = walker.current;
    }
    prefetch_node(walks.relation, walker.current);
  }
}

}  // namespace

void CpuBackend::walk(const Walks& given, const Execution& execution) {
  const int64_t grain = round_up(ceil_div(kStepsOfAThread, given.length + 1), kLanes);
  for_ranges(execution, given.count, grain, [&](auto simd, int64_t begin, int64_t end) {
    const Walks walks = given;  // which no store can alias
    if (walks.out == nullptr || walks.length == 0) {
      for (int64_t i = begin; i < end; ++i) walks.run(i);
    } else if (walks.bias.near == walks.bias.far) {
      for (int64_t i = begin; i < end; i += kLanes) {
        walk_in_step(walks, i, std::min<int64_t>(kLanes, end - i));
      }
    } else {
      walk_in_ring(simd, walks, begin, end);
    }
  });
}

}  // namespace wholestore::cpu
