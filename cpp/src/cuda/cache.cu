#include "cuda/move_rows.cuh"

// Ids change slots in one kernel, and rows are written in the next. A slot may change hands several
// times in the first, so only the id that holds it in the end writes its row.

namespace wholestore::gpu {
namespace {

__global__ void probe_cache_kernel(CacheView cache, CacheProbe probe, Tally tally) {
  unsigned hits = 0, misses = 0;
#pragma unroll 1
  for (int64_t i = first_item(); i < probe.ids.count; i += item_stride()) {
    const Probed found = probe_id(cache, probe, i);
    hits += found == Probed::hit;
    misses += found == Probed::miss;
  }
  add_to(tally, Tally::kHits, hits, misses);
}

struct AtomicSwap {
  __device__ bool operator()(unsigned long long* word, unsigned long long old,
                             unsigned long long bits) const {
    return atomicCAS(word, old, bits) == old;
  }
};

__global__ void claim_slots_kernel(CacheView cache, CacheProbe probe, int uses) {
#pragma unroll 1
  for (int64_t i = first_item(); i < probe.ids.count; i += item_stride()) {
    probe.wanted[i] = probe.wanted[i] ? claim_slot(cache, probe.misses[i], uses, AtomicSwap{}) : -1;
  }
}

template <class Mover>
__global__ void __launch_bounds__(kBlockThreads)
    fill_slots_kernel(CacheView cache, CacheProbe probe, const std::byte* rows, Tiling tiling) {
  scatter_tiles<Mover>(tiling, rows, [&](int64_t i, bool) -> std::byte* {
    const int32_t slot = probe.wanted[i];
    const bool holds = slot >= 0 && CacheEntry{cache.entries[slot]}.id() == probe.misses[i];
    return holds ? cache.rows.row(slot) : nullptr;
  });
}

__global__ void age_cache_kernel(CacheView cache, Ageing ageing) {
#pragma unroll 1
  for (int64_t i = first_item(); i < sketch_words(cache); i += item_stride()) {
    if (i < cache.rows.rows) age_entry(cache, ageing, i);
    if (ageing.halve) halve_sketch_word(cache, i);
  }
}

}  // namespace

void CudaBackend::probe_cache(const CacheView& cache, const CacheProbe& probe,
                              const Execution& execution) {
  const ContextScope scope(context_);
  launch_items(probe_cache_kernel, probe.ids.count, execution, cache, probe, execution.tally);
}

void CudaBackend::fill_cache(const CacheView& cache, const CacheProbe& probe, const std::byte* rows,
                             int uses, const Execution& execution) {
  const ContextScope scope(context_);
  launch_items(claim_slots_kernel, probe.ids.count, execution, cache, probe, uses);
  const int64_t row_bytes = cache.rows.row_bytes;
  with_pack_size<16>(alignment_bits(cache.rows.base, row_bytes) | alignment_bits(rows, 0),
                     [&](auto bytes) {
                       constexpr int kBytes = decltype(bytes)::value;
                       const Tiling tiling(probe.ids.count, row_bytes / kBytes);
                       launch_blocks(fill_slots_kernel<ByteMover<kBytes>>, tiling.tiles(),
                                     execution, cache, probe, rows, tiling);
                     });
}

void CudaBackend::age_cache(const CacheView& cache, Ageing ageing, const Execution& execution) {
  static_assert(CacheView::kSketchLinesPerSet * CacheView::kSketchLine / 8 >= CacheView::kWays);
  const ContextScope scope(context_);
  launch_items(age_cache_kernel, sketch_words(cache), execution, cache, ageing);
}

}  // namespace wholestore::gpu
