#include "cpu/draw.hpp"

#include <utility>

#include "cpu/backend.hpp"
#include "cpu/generator.hpp"
#include "cpu/prefetch_edges.hpp"
#include "cpu/weighted.hpp"

namespace wholestore::cpu {
namespace {

constexpr int64_t kItemsOfAThread = 1024;

void prefetch_weights(const Candidates& item, int64_t most) {
  if (item.weights == nullptr || item.degree == 0) return;
  const int64_t count = std::min(item.degree, most);
  for (int64_t edge = 0; edge < count; edge += 16) prefetch_line(item.weights + edge);
  prefetch_line(item.weights + count - 1);
}

// Finds the candidates of `count` items from `first` on, and how many picks each gets.
[[gnu::flatten]] void locate(const Frontier frontier, int64_t first, int64_t count,
                             Candidates* __restrict items, int64_t* __restrict picks) {
  constexpr int64_t kAhead = 24;
  // Otherwise there is nothing to wait for before an item is narrowed.
  const bool reads_edges = frontier.requests != nullptr || frontier.choice.weighted ||
                           (frontier.choice.timed && frontier.relation.times.row_bytes != 0);
  for (int64_t i = 0; i < std::min(kAhead, count); ++i) prefetch_offsets(frontier, first + i);
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) prefetch_offsets(frontier, first + i + kAhead);
    Candidates& item = items[i];
    frontier.find(first + i, item);
    if (!reads_edges) {
      picks[i] = item.fanout().picks(item.degree);
      continue;
    }
    prefetch_weights(item, std::max<int64_t>(item.choice.fanout, 1));
    prefetch_times(item);
    if (i >= kAhead) picks[i - kAhead] = items[i - kAhead].narrow();
  }
  for (int64_t i = std::max<int64_t>(count - kAhead, 0); reads_edges && i < count; ++i) {
    picks[i] = items[i].narrow();
  }
}

void choose(const Candidates& item, int64_t count, int64_t* chosen) {
  Generator generator(item.random.seed, item.random.subsequence);
  if (item.weights == nullptr) return choose_edges(generator, item.fanout(), item.degree, chosen);
  const Race race = Race::of(item, generator);
  if (item.fanout().draws_independently()) return choose_with_replacement(race, count, chosen);
  if (needs_race(item.fanout(), count, race.degree)) return choose_by_race(race, count, chosen);
  list_weighted_edges(race, count, chosen);
}

// An item's edges are chosen, into the memory of its picks, some time before they are read.
void pick(const Frontier& frontier, int64_t first, int64_t count,
          const Candidates* __restrict items, const int64_t* __restrict offsets, const Picks out) {
  constexpr int64_t kAhead = 12;
  const int64_t* positions = frontier.positions ? frontier.positions + first : nullptr;
  const int64_t first_position = frontier.begin.value + first;
  const auto prepare = [&](int64_t i) {
    const Candidates& item = items[i];
    const int64_t picks = offsets[i + 1] - offsets[i];
    const auto prefetch = [&](int64_t edge) {
      prefetch_line(item.sources.address(edge));
      if (out.edge_ids != nullptr) prefetch_line(item.edge_ids.address(edge));
    };
    if (picks == 0) return;
    if (item.all_taken()) {
      prefetch(0);
      if (picks > 1) prefetch(picks - 1);
      return;
    }
    if (i + 8 < count) prefetch_weights(items[i + 8], 128);
    int64_t* chosen = out.neighbours + offsets[i] * out.stride;
    choose(item, picks, chosen);
    for (int64_t k = 0; k < picks; ++k) prefetch(chosen[k]);
  };

  for (int64_t i = 0; i < std::min(kAhead, count); ++i) prepare(i);
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) prepare(i + kAhead);
    const Candidates& item = items[i];
    const int64_t at = offsets[i], picks = offsets[i + 1] - at;
    const int64_t* chosen = item.all_taken() ? nullptr : out.neighbours + at * out.stride;
    const auto centre = static_cast<int32_t>(positions ? positions[i] : first_position + i);
    // Backwards, since picks with a stride spread over the choices that follow them.
    for (int64_t k = picks; k-- > 0;) {
      out.write(at + k, item, chosen ? chosen[k] : k);
      if (out.centres != nullptr) out.centres[at + k] = centre;
    }
  }
}

}  // namespace

Drawer::Drawer(Workspace& workspace, InstructionSet instructions, int threads)
    : instructions_(instructions),
      threads_(threads),
      run_(kItemsOfAThread * (threads > 1 ? 4 * threads : 1)),
      items_(workspace.take<Candidates>(run_)),
      spans_(workspace.take<EdgeSpan>(run_)),
      offsets_(workspace.take<int64_t>(run_ + 1)) {}

void Drawer::draw(const Frontier& given, const Picks& out) const {
  Frontier frontier = given;
  frontier.begin = {given.begin.get()};
  const int64_t count = frontier.count(), start = out.start.get();
  const bool uniform = is_uniform(frontier) && out.centres != nullptr;
  int64_t total = start;
  for (int64_t first = 0; first < count; first += run_) {
    const int64_t run = std::min(run_, count - first);
    parallel_for(threads_, run, kItemsOfAThread, [&](int64_t begin, int64_t end) {
      const int64_t from = first + begin, items = end - begin;
      if (uniform) return locate_uniform(frontier, from, items, spans_ + begin, offsets_ + begin);
      locate(frontier, from, items, items_ + begin, offsets_ + begin);
    });
    for (int64_t i = 0; i < run; ++i) total += std::exchange(offsets_[i], total);
    offsets_[run] = total;
    if (out.offsets != nullptr) std::copy_n(offsets_, run, out.offsets + first);
    if (total > out.capacity) continue;
    parallel_for(threads_, run, kItemsOfAThread, [&](int64_t begin, int64_t end) {
      const int64_t from = first + begin, items = end - begin;
      if (uniform)
        return pick_uniform(frontier, from, items, spans_ + begin, offsets_ + begin, out);
      with_instruction_set(instructions_, [&](auto) {
        pick(frontier, from, items, items_ + begin, offsets_ + begin, out);
      });
    });
  }
  if (out.offsets != nullptr) out.offsets[count] = total;
  *out.wanted = total;
  *out.end = total > out.capacity ? start : total;
}

size_t CpuBackend::draw(const Frontier& frontier, const Picks& picks, const Execution& execution) {
  Workspace workspace(execution);
  const Drawer drawer(workspace, instructions_, execution.threads);
  if (!workspace.fits()) return workspace.needed();
  drawer.draw(frontier, picks);
  return kDone;
}

}  // namespace wholestore::cpu
