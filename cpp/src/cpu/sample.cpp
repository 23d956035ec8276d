#include "cpu/backend.hpp"
#include "cpu/generator.hpp"
#include "cpu/prefetch.hpp"
#include "cpu/weighted.hpp"

namespace wholestore::cpu {
namespace {

// Inlined by force, since GCC drops a call that only prefetches.
[[gnu::always_inline]] inline void prefetch_weights(const Frontier& frontier, int64_t index,
                                                    int64_t most) {
  if (!frontier.weighted() || index >= frontier.count || frontier.degree(index) == 0) return;
  const float* weights = frontier.weights_of(index);
  const int64_t count = std::min(frontier.degree(index), most);
  for (int64_t edge = 0; edge < count; edge += 16) prefetch_line(weights + edge);
  prefetch_line(weights + count - 1);
}

void pick_weighted(const Race& race, Fanout fanout, int64_t first, int64_t count, int64_t* chosen) {
  if (fanout.draws_independently()) return draw_with_replacement(race, first, count, chosen);
  if (needs_race(fanout, count, race.degree)) return choose_by_race(race, first, count, chosen);
  list_weighted_edges(race, first, count, chosen);
}

}  // namespace

size_t CpuBackend::count_picks(const Frontier& frontier, Fanout fanout, int64_t* offsets,
                               const Execution&) {
  int64_t total = 0;
  for (int64_t i = 0; i < frontier.count; ++i) {
    offsets[i] = total;
    prefetch_weights(frontier, i + 24, std::max<int64_t>(fanout.limit, 1));
    total += count_picks_of(frontier, i, fanout);
  }
  offsets[frontier.count] = total;
  return kDone;
}

void CpuBackend::pick_edges(const Frontier& frontier, Fanout fanout, RandomState state,
                            const Picks& picks, const Execution& execution) {
  for_ranges(execution, frontier.count, 2048, [=](auto, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = frontier.first_edge(i), degree = frontier.degree(i);
      int64_t* edges = picks.edges + picks.offsets[i];
      if (frontier.weighted()) {
        prefetch_weights(frontier, i + 8, 128);
        const int64_t count = picks.offsets[i + 1] - picks.offsets[i];
        if (count == 0) continue;
        const Race race = Race::of(frontier, i, Generator::for_node(state, frontier.nodes[i]));
        pick_weighted(race, fanout, first, count, edges);
      } else if (fanout.takes_all(degree)) {
        for (int64_t edge = 0; edge < degree; ++edge) edges[edge] = first + edge;
      } else {
        Generator generator = Generator::for_node(state, frontier.nodes[i]);
        choose_edges(generator, fanout, first, degree, edges);
      }
      std::fill(picks.centres + picks.offsets[i], picks.centres + picks.offsets[i + 1],
                frontier.first_position + i);
    }
  });
}

}  // namespace wholestore::cpu
