#include "cpu/backend.hpp"
#include "cpu/generator.hpp"

namespace wholestore::cpu {

size_t CpuBackend::count_picks(const Frontier& frontier, Fanout fanout, int64_t* offsets,
                               const Execution&) {
  int64_t total = 0;
  for (int64_t i = 0; i < frontier.count; ++i) {
    offsets[i] = total;
    total += fanout.picks(frontier.degree(i));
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
      if (fanout.takes_all(degree)) {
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
