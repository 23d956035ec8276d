#pragma once

#include "common/candidates.hpp"
#include "common/element.hpp"

// A step proposes edges until one is accepted. So a walk needs no table of probabilities, and
// node2vec asks the node before for a neighbour only where the answer matters.

namespace wholestore {

// A walk in progress. On a collective graph it travels to the node whose edges it needs next.
struct Walker {
  static constexpr int64_t kNone = -1;

  uint64_t random = 0;
  int64_t steps = 0;
  int64_t previous = kNone;
  int64_t current = kNone;    // or kNone, after a dead end
  int64_t candidate = kNone;  // if set, it depends on whether `previous` has this neighbour

  WHOLESTORE_HD static Walker starting(uint64_t seed, int64_t number, int64_t node) {
    return {.random = derive(derive(mix(seed), number), node), .current = node};
  }

  WHOLESTORE_HD uint64_t draw() { return mix(random += 0x9e3779b97f4a7c15); }
  WHOLESTORE_HD double chance() { return static_cast<int64_t>(draw() >> 11) * 0x1p-53; }
  WHOLESTORE_HD int64_t needs() const { return candidate == kNone ? current : previous; }

  WHOLESTORE_HD void move(int64_t node) { previous = current, current = node, ++steps; }
};

// One node's edges.
struct WalkEdges {
  IdColumn sources;
  const float* weights = nullptr;
  int64_t degree = 0;  // 0 at a dead end, also where no weight is positive
  float heaviest = 0;

  WHOLESTORE_HD void set(const Relation& relation, int64_t node, bool weighted) {
    Candidates all;
    all.set(relation, {.node = node, .time = 0, .random = {}, .choice = {.weighted = weighted}});
    sources = all.sources, weights = all.weights, degree = all.degree;
  }

  // Weights are never below 0, so they compare as integers do, for which the loop vectorises.
  WHOLESTORE_HD void weigh() {
    if (weights == nullptr) return;
    int32_t most = 0;
    for (int64_t edge = 0; edge < degree; ++edge) {
      const int32_t bits = bits_as<int32_t>(weights[edge]);
      most = bits > most ? bits : most;
    }
    heaviest = bits_as<float>(most);
    if (most == 0) degree = 0;
  }

  WHOLESTORE_HD int64_t propose(Walker& walker) const {
    while (true) {
      const int64_t edge = multiply_high(walker.draw(), static_cast<uint64_t>(degree));
      if (weights == nullptr || walker.chance() * heaviest < weights[edge]) return edge;
    }
  }

  WHOLESTORE_HD bool come_from(int64_t node) const {
    return sources.wide ? holds(node) : holds(static_cast<int32_t>(node));
  }

 private:
  template <class Id>
  WHOLESTORE_HD bool holds(Id node) const {
    constexpr int kRun = 64;  // without a branch, so that it vectorises
    const Id* ids = reinterpret_cast<const Id*>(sources.data);
    Id found = 0;
    int64_t edge = 0;
    for (; edge + kRun <= degree; edge += kRun) {
      for (int i = 0; i < kRun; ++i) found |= -Id{ids[edge + i] == node};
      if (found) return true;
    }
    for (; edge < degree; ++edge) found |= -Id{ids[edge] == node};
    return found;
  }
};

// The chance that a proposal is accepted, by where it lies from the node before. One is 1.
struct WalkBias {
  double back = 1, near = 1, far = 1;

  WHOLESTORE_HD bool is_flat() const { return back == near && near == far; }

  // Moves the walker, gives it a candidate, or leaves it to propose again.
  WHOLESTORE_HD void judge(Walker& walker, int64_t node) const {
    if (is_flat() || walker.steps == 0) return walker.move(node);
    const double chance = walker.chance();
    const bool returns = node == walker.previous;
    if (chance < (returns ? back : near < far ? near : far)) return walker.move(node);
    if (!returns && chance < (near < far ? far : near)) walker.candidate = node;
  }

  WHOLESTORE_HD void settle(Walker& walker, const WalkEdges& of_previous) const {
    if (of_previous.come_from(walker.candidate) == (near > far)) walker.move(walker.candidate);
    walker.candidate = Walker::kNone;
  }
};

struct Walks {
  Relation relation;
  WalkBias bias;
  bool weighted = false;
  uint64_t seed = 0;
  int64_t count = 0, length = 0;

  // With `starts` and `out`, whole walks: a row of length + 1 for each. With `starts` and
  // `walkers`, those are set up. With only `walkers`, each advances as far as one node's edges go.
  const int64_t* starts = nullptr;
  int64_t* out = nullptr;
  Walker* walkers = nullptr;

  WHOLESTORE_HD Walker start(int64_t i) const { return Walker::starting(seed, i, starts[i]); }

  // Takes at most one step.
  WHOLESTORE_HD void advance(Walker& walker) const {
    const bool settles = walker.candidate != Walker::kNone;
    WalkEdges edges;
    edges.set(relation, walker.needs(), weighted && !settles);
    if (settles) return bias.settle(walker, edges);
    edges.weigh();
    if (edges.degree == 0) return walker.move(Walker::kNone);
    for (const int64_t steps = walker.steps;
         walker.steps == steps && walker.candidate == Walker::kNone;) {
      bias.judge(walker, edges.sources[edges.propose(walker)]);
    }
  }

  WHOLESTORE_HD void run(int64_t i) const {
    Walker walker = starts == nullptr ? walkers[i] : start(i);
    if (out == nullptr) {
      if (starts == nullptr) advance(walker);
      walkers[i] = walker;
      return;
    }
    int64_t* row = out + i * (length + 1);
    row[0] = walker.current;
    while (walker.steps < length) {
      advance(walker);
      row[walker.steps] = walker.current;
    }
  }
};

}  // namespace wholestore
