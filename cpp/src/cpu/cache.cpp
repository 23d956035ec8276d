#include "cpu/backend.hpp"
#include "cpu/prefetch.hpp"
#include "cpu/row_access.hpp"
#include "cpu/tally.hpp"

// One thread does the bookkeeping, so the same calls keep the same rows.

namespace wholestore::cpu {
namespace {

constexpr int64_t kAhead = 12;

void prefetch_place(const CacheView& cache, int64_t id) {
  const CachePlace place(cache, id);
  prefetch_line(cache.entries + place.first_slot);
  prefetch_line(cache.entries + place.first_slot + cache.ways - 1);
  prefetch_line(place.counters);
}

}  // namespace

void CpuBackend::probe_cache(const CacheView& view, const CacheProbe& given,
                             const Execution& execution) {
  with_instruction_set(instructions_, [&, cache = view, probe = given](auto) {
    int64_t hits = 0, misses = 0;
    for (int64_t i = 0; i < probe.ids.count; ++i) {
      const int64_t later = probe.ids[std::min(i + kAhead, probe.ids.count - 1)];
      if (cache.takes(later)) prefetch_place(cache, later);
      const Probed found = probe_id(cache, probe, i);
      hits += found == Probed::hit;
      misses += found == Probed::miss;
    }
    add_to(execution.tally, Tally::kHits, hits);
    add_to(execution.tally, Tally::kMisses, misses);
  });
}

void CpuBackend::fill_cache(const CacheView& cache, const CacheProbe& probe, const std::byte* rows,
                            int uses, const Execution&) {
  int32_t* positions = probe.wanted;
  int64_t count = 0;
  for (int64_t i = 0; i < probe.ids.count; ++i) {
    const bool wanted = probe.wanted[i];
    positions[count] = static_cast<int32_t>(i);
    count += wanted;
  }
  const auto swap = [](unsigned long long* word, auto, auto bits) { return *word = bits, true; };
  const int64_t bytes = cache.rows.row_bytes;
  for (int64_t k = 0; k < count; ++k) {
    const int64_t later = positions[std::min(k + kAhead, count - 1)];
    prefetch_place(cache, probe.misses[later]);
    prefetch_row(rows + later * bytes, bytes);
    const int32_t slot = claim_slot(cache, probe.misses[positions[k]], uses, swap);
    if (slot >= 0) copy_row(cache.rows.row(slot), rows + positions[k] * bytes, bytes);
  }
}

void CpuBackend::age_cache(const CacheView& cache, Ageing ageing, const Execution&) {
  for (int64_t slot = 0; slot < cache.rows.rows; ++slot) age_entry(cache, ageing, slot);
  for (int64_t i = 0; ageing.halve && i < sketch_words(cache); ++i) halve_sketch_word(cache, i);
}

}  // namespace wholestore::cpu
