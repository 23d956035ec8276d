#include "cpu/backend.hpp"
#include "cpu/prefetch.hpp"

namespace wholestore::cpu {
namespace {

struct PlainWords {
  uint32_t claim(uint32_t* word, uint32_t value) const {
    const uint32_t held = *word;
    if (held == 0) *word = value;
    return held;
  }
  void add(uint32_t* word, uint32_t amount) const { *word += amount; }
  void lower(uint32_t* word, uint32_t value) const { *word = value; }
};

// Calls visit(i, key, home) for each key in [begin, end), having prefetched `places[home]`.
template <class Table, class Place, class Keys, class Visit>
void visit_homes(const Table table, const Place* places, const Keys keys, int64_t begin,
                 int64_t end, Visit&& visit) {
  constexpr int64_t kAhead = 64;
  int64_t homes[kAhead];
  const auto fetch = [&](int64_t i) {
    prefetch_line(places + (homes[i & (kAhead - 1)] = table.home(keys[i])));
  };
  for (int64_t i = begin; i < std::min(begin + kAhead, end); ++i) fetch(i);
  for (int64_t i = begin; i < end; ++i) {
    const int64_t home = homes[i & (kAhead - 1)];
    if (i + kAhead < end) fetch(i + kAhead);
    visit(i, keys[i], home);
  }
}

uint32_t match(Portable, const KeyBucket& bucket, int64_t key) { return bucket.match(key); }

#ifdef __x86_64__
WHOLESTORE_AVX2 uint32_t match(Avx2, const KeyBucket& bucket, int64_t key) {
  static_assert(KeyBucket::kEntries == 5);
  const __m256i equal = _mm256_cmpeq_epi64(
      _mm256_load_si256(reinterpret_cast<const __m256i*>(bucket.keys)), _mm256_set1_epi64x(key));
  __m128i found = _mm_and_si128(
      _mm_packs_epi32(_mm256_castsi256_si128(equal), _mm256_extracti128_si256(equal, 1)),
      _mm_loadu_si128(reinterpret_cast<const __m128i*>(bucket.slots)));
  found = _mm_or_si128(found, _mm_shuffle_epi32(found, 0x4e));
  found = _mm_or_si128(found, _mm_shuffle_epi32(found, 0xb1));
  const uint32_t last = bucket.slots[4] & -static_cast<uint32_t>(bucket.keys[4] == key);
  return _mm_cvtsi128_si32(found) | last;
}
#endif

// Keys that lie beyond their home are few, but each would cost a wrong guess and a cache miss. So a
// block's are set aside without a branch, and their next buckets are fetched together.
template <class Simd, class Key>
void find_range(Simd simd, const KeyIndex index, const Key* keys, int64_t* slots, int64_t begin,
                int64_t end) {
  constexpr int kBlock = 64;
  struct {
    int64_t position, key, bucket;
  } later[kBlock];
  int waiting = 0;
  const auto catch_up = [&] {
    for (int k = 0; k < waiting; ++k) {
      prefetch_line(index.buckets + (later[k].bucket = index.next(later[k].bucket)));
    }
    for (int k = 0; k < waiting; ++k) {
      slots[later[k].position] = index.find(later[k].key, later[k].bucket);
    }
    waiting = 0;
  };
  visit_homes(index, index.buckets, keys, begin, end, [&](int64_t i, int64_t key, int64_t home) {
    const uint32_t found = match(simd, index.buckets[home], key);
    slots[i] = int64_t{found} - 1;
    later[waiting] = {i, key, home};
    waiting += (found == 0) & (index.buckets[home].passed != 0);
    if (waiting == kBlock) catch_up();
  });
  catch_up();
}

}  // namespace

void CpuBackend::find_keys(const KeyIndex& index, IdView keys, int64_t* slots,
                           const Execution& execution) {
  for_ranges(execution, keys.count, rows_per_task(0), [&](auto simd, int64_t begin, int64_t end) {
    const auto find = [&](auto* typed) { find_range(simd, index, typed, slots, begin, end); };
    keys.wide ? find(static_cast<const int64_t*>(keys.data))
              : find(static_cast<const int32_t*>(keys.data));
  });
}

void CpuBackend::locate_keys(const KeyDirectory& directory, IdView keys, int64_t* slots,
                             const Execution& execution) {
  constexpr int64_t kAhead = 32;
  for_ranges(execution, keys.count, rows_per_task(0), [&](auto, int64_t begin, int64_t end) {
    KeyDirectory::Place places[kAhead];
    const auto fetch = [&](int64_t i) {
      const KeyDirectory::Place place = places[i % kAhead] = directory.place(keys[i]);
      prefetch_line(directory.indexes[place.owner].buckets + place.home);
    };
    for (int64_t i = begin; i < std::min(begin + kAhead, end); ++i) fetch(i);
    for (int64_t i = begin; i < end; ++i) {
      const KeyDirectory::Place place = places[i % kAhead];
      if (i + kAhead < end) fetch(i + kAhead);
      slots[i] = directory.find(keys[i], place);
    }
  });
}

void CpuBackend::insert_keys(const KeyIndex& index, IdView keys, const int64_t* slots,
                             const Execution&) {
  visit_homes(index, index.buckets, keys, 0, keys.count, [=](int64_t i, int64_t key, int64_t home) {
    index.insert(key, home, slots != nullptr ? slots[i] : i, PlainWords{});
  });
}

void CpuBackend::erase_keys(const KeyIndex& index, IdView keys, const Execution&) {
  visit_homes(index, index.buckets, keys, 0, keys.count,
              [=](int64_t, int64_t key, int64_t home) { index.erase(key, home, PlainWords{}); });
}

size_t CpuBackend::number_keys(const KeyNumbering& numbering, const Execution& execution) {
  Workspace workspace(execution);
  uint32_t* cells = workspace.take<uint32_t>(numbering.cell_count());
  if (!workspace.fits()) return workspace.needed();
  std::fill_n(cells, numbering.cell_count(), 0);
  visit_homes(numbering, cells, numbering.keys, 0, numbering.keys.count,
              [=](int64_t i, int64_t, int64_t home) {
                numbering.write_id(i, cells[numbering.meet(cells, i, home, PlainWords{})]);
              });
  return kDone;
}

}  // namespace wholestore::cpu
