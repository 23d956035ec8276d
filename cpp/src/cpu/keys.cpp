#include <numeric>

#include "common/key_change.hpp"
#include "common/key_survey.hpp"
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
  void count(unsigned long long* word, int64_t amount) const { *word += amount; }
  int64_t read(const int64_t* word) const { return *word; }
  bool replace(int64_t* word, int64_t, int64_t value) const { return *word = value, true; }
};

// Runs a pass for the items up to `count`. `store` is one number or none.
template <class Pass, class... Store>
void run_pass(const Pass pass, int64_t count, Store... store) {
  constexpr int64_t kAhead = 16;
  constexpr bool kFirst = requires { pass.wanted_first(store..., count); };
  constexpr bool kWants = requires { pass.wanted(store..., count); };
  for (int64_t i = -kAhead * (kFirst + kWants); i < count; ++i) {
    if constexpr (kFirst) {
      if (i + 2 * kAhead < count) prefetch_line(pass.wanted_first(store..., i + 2 * kAhead));
    }
    if constexpr (kWants) {
      if (i + kAhead >= 0 && i + kAhead < count) prefetch_line(pass.wanted(store..., i + kAhead));
    }
    if (i >= 0) pass(store..., i, PlainWords{});
  }
}

struct Passes {
  const Execution& execution;
  InstructionSet instructions;

  template <class T>
  void clear(T* values, int64_t count) const {
    std::fill_n(values, count, 0);
  }

  template <class Pass>
  void each(int64_t count, const Pass& pass) const {
    run_pass(pass, count);
  }

  template <class Pass>
  void each(const StoreSpans& spans, const Pass& pass) const {
    for (int64_t s = 0; s < spans.stores && spans.total > 0; ++s) {
      if (const int64_t count = spans.firsts[s + 1] - spans.firsts[s]) run_pass(pass, count, s);
    }
  }

  template <class Pass>
  void each_row(const StoreSpans& spans, const Pass& pass) const {
    if (spans.total == 0) return;
    parallel_for(execution.threads, spans.total, 1024, [&](int64_t begin, int64_t end) {
      with_instruction_set(instructions, [&](auto) {
        for (int64_t i = begin, s = 0; i < end; ++i) {
          while (spans.firsts[s + 1] <= i) ++s;
          pass(s, i - spans.firsts[s], 0, 1);
        }
      });
    });
  }

  // Orders the items by their list, and leaves out those that are in none.
  class Lists {
   public:
    Lists(Workspace& workspace, int64_t items, int64_t lists)
        : items_(items), lists_(lists), ends_(workspace.take<int32_t>(lists + 1)) {}

    void order(const uint32_t* lists, int32_t* order, const Execution&) const {
      std::fill_n(ends_, lists_ + 1, 0);
      for (int64_t i = 0; i < items_; ++i) {
        if (lists[i] < lists_) ++ends_[lists[i] + 1];
      }
      std::partial_sum(ends_, ends_ + lists_, ends_);
      for (int32_t i = 0; i < items_; ++i) {
        if (lists[i] < lists_) order[ends_[lists[i]]++] = i;
      }
    }

   private:
    int64_t items_, lists_;
    int32_t* ends_;
  };

  // Writes as many of each store's sampled slots as it evicts, in the order of a stable sort.
  class Lowest {
   public:
    Lowest(Workspace& workspace, const StoreSpans& spans)
        : spans_(spans), ranked_(workspace.take<Ranked>(spans.total)) {}

    void choose(const KeyStore* stores, const uint64_t* scores, const int32_t* slots,
                int32_t* lowest, const Execution&) const {
      for (int64_t s = 0; s < spans_.stores; ++s) {
        const int64_t first = spans_.firsts[s], wanted = stores[s].evicted;
        if (wanted == 0) continue;
        Ranked* end = candidates(scores + first, spans_.firsts[s + 1] - first, wanted);
        std::nth_element(ranked_, ranked_ + wanted, end);
        std::sort(ranked_, ranked_ + wanted);
        for (int64_t j = 0; j < wanted; ++j) {
          lowest[first + j] = slots[first + static_cast<uint32_t>(ranked_[j])];
        }
      }
    }

   private:
    using Ranked = unsigned __int128;  // a score above its place

    // Selecting mispredicts a branch for every other score. So a bound is guessed from a few of
    // them, and only the scores up to it take part, if those are enough.
    Ranked* candidates(const uint64_t* scores, int64_t count, int64_t wanted) const {
      const int64_t stride = wanted < 8 ? 8 : 16, probes = count / stride;
      const int64_t place = 5 * wanted / (4 * stride) + 2;
      uint64_t bound = UINT64_MAX;
      if (place < probes / 2) {
        auto* probed = reinterpret_cast<uint64_t*>(ranked_);
        for (int64_t j = 0; j < probes; ++j) probed[j] = scores[j * stride];
        std::nth_element(probed, probed + place, probed + probes);
        bound = probed[place];
      }
      for (;; bound = UINT64_MAX) {
        Ranked* end = ranked_;
        for (int64_t j = 0; j < count; ++j) {
          const Ranked ranked = Ranked{scores[j]} << 64 | j;
          memcpy(end, &ranked, sizeof ranked);
          end += scores[j] <= bound;
        }
        if (end - ranked_ >= wanted) return end;
      }
    }

    StoreSpans spans_;
    Ranked* ranked_;
  };

  struct Sums {
    int64_t count;

    Sums(Workspace&, int64_t values) : count(values) {}

    void run(int32_t* values, const Execution&) const {
      std::exclusive_scan(values, values + count, values, 0);
    }
  };
};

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
template <class Simd, class Keys, class ShardOf>
void find_range(Simd simd, Keys keys, ShardOf shard_of, int64_t* slots, int64_t begin,
                int64_t end) {
  constexpr int kBlock = 64;
  struct Search {
    const KeyShard* shard;
    const KeyBucket* bucket;
  } ahead[kBlock];
  struct {
    Search search;
    int64_t position, key;
  } later[kBlock];
  int waiting = 0;
  const auto catch_up = [&] {
    for (int k = 0; k < waiting; ++k) {
      auto& [shard, bucket] = later[k].search;
      bucket = shard->index.buckets + shard->index.next(bucket - shard->index.buckets);
      prefetch_line(bucket);
    }
    for (int k = 0; k < waiting; ++k) {
      const auto& [shard, bucket] = later[k].search;
      const int64_t slot = shard->index.find(later[k].key, bucket - shard->index.buckets);
      slots[later[k].position] = slot < 0 ? slot : shard->first_slot + slot;
    }
    waiting = 0;
  };
  const auto fetch = [&](int64_t i) {
    static constexpr KeyBucket kEmpty{};
    static constexpr KeyShard kNone{};
    const KeyShard* shard = shard_of(i, keys(i));
    Search& search = ahead[i & (kBlock - 1)] = {&kNone, &kEmpty};
    if (shard != nullptr) search = {shard, shard->index.buckets + shard->index.home(keys(i))};
    prefetch_line(search.bucket);
  };
  for (int64_t i = begin; i < std::min(begin + kBlock, end); ++i) fetch(i);
  for (int64_t i = begin; i < end; ++i) {
    const Search search = ahead[i & (kBlock - 1)];
    const int64_t key = keys(i);
    if (i + kBlock < end) fetch(i + kBlock);
    const uint32_t found = match(simd, *search.bucket, key);
    slots[i] = (search.shard->first_slot & -int64_t{found != 0}) + found - 1;
    later[waiting] = {search, i, key};
    waiting += (found == 0) & (search.bucket->passed != 0);
    if (waiting == kBlock) catch_up();
  }
  catch_up();
}

struct IndexKeys {
  KeyIndex index;
  const int64_t* keys;
  int64_t first_slot;

  const void* wanted(int64_t i) const { return index.buckets + index.home(keys[i]); }

  void operator()(int64_t i, PlainWords words) const {
    index.insert(keys[i], index.home(keys[i]), first_slot + i, words);
  }
};

}  // namespace

void CpuBackend::find_keys(const KeyFinding& finding, const Execution& execution) {
  const KeyBatch& batch = finding.batch;
  const bool plain = batch.places == nullptr && !batch.paired && batch.keys.wide;
  const auto find = [&](auto simd, int64_t begin, int64_t end) {
    if (plain && finding.ranks == 1 && !batch.trained_only) {
      const auto keys = [at = static_cast<const int64_t*>(batch.keys.data)](int64_t i) {
        return at[i];
      };
      const auto only = [shard = finding.shard_of(0, 0)](int64_t, int64_t) { return shard; };
      return find_range(simd, keys, only, finding.slots, begin, end);
    }
    const auto any = [finding](int64_t i, int64_t key) { return finding.shard_of(i, key); };
    find_range(simd, [batch](int64_t i) { return batch.key(i); }, any, finding.slots, begin, end);
  };
  for_ranges(execution, batch.keys.count, rows_per_task(0), find);
}

void CpuBackend::index_keys(const KeyIndex& index, std::span<const int64_t> keys,
                            int64_t first_slot, const Execution&) {
  run_pass(IndexKeys{index, keys.data(), first_slot}, std::ssize(keys));
}

size_t CpuBackend::number_keys(const KeyNumbering& numbering, const Execution& execution) {
  return key_passes::number(numbering, Passes{execution, instructions_});
}

void CpuBackend::list_keys(const KeyListing& listing, const Execution&) {
  run_pass(key_passes::List{listing}, *listing.distinct);
}

size_t CpuBackend::survey_keys(const KeySurvey& survey, const Execution& execution) {
  return key_passes::survey(survey, Passes{execution, instructions_});
}

size_t CpuBackend::change_keys(const KeyChange& change, const Execution& execution) {
  return key_passes::change(change, Passes{execution, instructions_});
}

}  // namespace wholestore::cpu
