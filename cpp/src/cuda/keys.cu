#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "common/key_change.hpp"
#include "common/key_survey.hpp"
#include "cuda/claims.cuh"
#include "cuda/scan.cuh"

namespace wholestore::gpu {
namespace {

constexpr int kRowLanes = 32;

struct AtomicWords {
  using Wide = unsigned long long;

  __device__ uint32_t claim(uint32_t* word, uint32_t value) const {
    return claim_word(word, 0u, value);
  }
  __device__ void add(uint32_t* word, uint32_t amount) const { atomicAdd(word, amount); }
  __device__ void lower(uint32_t* word, uint32_t value) const { lower_word(word, value); }
  __device__ void count(Wide* word, int64_t amount) const { atomicAdd(word, Wide(amount)); }
  __device__ int64_t read(const int64_t* word) const {
    return *static_cast<const volatile int64_t*>(word);
  }
  __device__ bool replace(int64_t* word, int64_t held, int64_t value) const {
    return atomicCAS(reinterpret_cast<Wide*>(word), Wide(held), Wide(value)) == Wide(held);
  }
};

template <class Pass>
__global__ void keys_kernel(int64_t count, Pass pass) {
#pragma unroll 1
  for (int64_t i = first_item(); i < count; i += item_stride()) pass(i, AtomicWords{});
}

template <class Pass>
__global__ void stores_kernel(StoreSpans spans, Pass pass) {
#pragma unroll 1
  for (int64_t i = first_item(); i < spans.total; i += item_stride()) {
    const int64_t store = last_not_above(spans.firsts, spans.stores, i);
    pass(store, i - spans.firsts[store], AtomicWords{});
  }
}

template <class Pass>
__global__ void store_rows_kernel(StoreSpans spans, Pass pass) {
#pragma unroll 1
  for (int64_t i = first_item(); i < spans.total * kRowLanes; i += item_stride()) {
    const int64_t row = i / kRowLanes, store = last_not_above(spans.firsts, spans.stores, row);
    pass(store, row - spans.firsts[store], static_cast<int>(i % kRowLanes), kRowLanes);
  }
}

struct Find {
  KeyFinding finding;

  __device__ void operator()(int64_t i, AtomicWords) const {
    const int64_t key = finding.batch.key(i);
    const KeyShard* shard = finding.shard_of(i, key);
    const int64_t slot = shard != nullptr ? shard->index.find(key, shard->index.home(key)) : -1;
    finding.slots[i] = slot < 0 ? slot : shard->first_slot + slot;
  }
};

struct IndexKeys {
  KeyIndex index;
  const int64_t* keys;
  int64_t first_slot;

  __device__ void operator()(int64_t i, AtomicWords words) const {
    index.insert(keys[i], index.home(keys[i]), first_slot + i, words);
  }
};

struct CountUp {
  int32_t* values;

  __device__ void operator()(int64_t i, AtomicWords) const { values[i] = static_cast<int32_t>(i); }
};

// A stable sort of `count` values by the low `bits` of their keys.
template <class Key>
class PairSort {
 public:
  PairSort(Workspace& workspace, int64_t count, int bits)
      : count_(static_cast<int>(count)), bits_(bits), sorted_keys_(workspace.take<Key>(count)) {
    if (count > 0) check(sort(nullptr, bytes_, nullptr, nullptr, nullptr, nullptr), "size a sort");
    scratch_ = workspace.take<std::byte>(bytes_);
  }

  void run(const Key* keys, const int32_t* values, int32_t* sorted,
           const Execution& execution) const {
    size_t bytes = bytes_;
    check(sort(scratch_, bytes, keys, values, sorted, stream_of(execution)), "sort keys");
  }

  int count() const { return count_; }

 private:
  cudaError_t sort(void* scratch, size_t& bytes, const Key* keys, const int32_t* values,
                   int32_t* sorted, cudaStream_t stream) const {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys_, values, sorted,
                                           count_, 0, bits_, stream);
  }

  int count_, bits_;
  Key* sorted_keys_;
  std::byte* scratch_;
  size_t bytes_ = 0;
};

struct Passes {
  const Execution& execution;

  template <class T>
  void clear(T* values, int64_t count) const {
    fill_bytes(values, 0, count * sizeof(T), execution);
  }

  template <class Pass>
  void each(int64_t count, const Pass& pass) const {
    launch_items(keys_kernel<Pass>, count, execution, count, pass);
  }

  template <class Pass>
  void each(const StoreSpans& spans, const Pass& pass) const {
    launch_items(stores_kernel<Pass>, spans.total, execution, spans, pass);
  }

  template <class Pass>
  void each_row(const StoreSpans& spans, const Pass& pass) const {
    launch_items(store_rows_kernel<Pass>, spans.total * kRowLanes, execution, spans, pass);
  }

  class Lists {
   public:
    Lists(Workspace& workspace, int64_t items, int64_t lists)
        : sort_(workspace, items, std::bit_width(static_cast<uint64_t>(lists))),
          positions_(workspace.take<int32_t>(items)) {}

    void order(const uint32_t* lists, int32_t* order, const Execution& execution) const {
      Passes{execution}.each(sort_.count(), CountUp{positions_});
      sort_.run(lists, positions_, order, execution);
    }

   private:
    PairSort<uint32_t> sort_;
    int32_t* positions_;
  };

  class Lowest {
   public:
    Lowest(Workspace& workspace, const StoreSpans& spans)
        : sort_(workspace, spans.total,
                KeyChange::kScoreBits + std::bit_width(static_cast<uint64_t>(spans.stores - 1))) {}

    void choose(const KeyStore*, const uint64_t* scores, const int32_t* slots, int32_t* lowest,
                const Execution& execution) const {
      sort_.run(scores, slots, lowest, execution);
    }

   private:
    PairSort<uint64_t> sort_;
  };

  using Sums = PrefixSum<int32_t>;
};

}  // namespace

void CudaBackend::find_keys(const KeyFinding& finding, const Execution& execution) {
  const ContextScope scope(context_);
  Passes{execution}.each(finding.batch.keys.count, Find{finding});
}

void CudaBackend::index_keys(const KeyIndex& index, std::span<const int64_t> keys,
                             int64_t first_slot, const Execution& execution) {
  const ContextScope scope(context_);
  Passes{execution}.each(std::ssize(keys), IndexKeys{index, keys.data(), first_slot});
}

size_t CudaBackend::number_keys(const KeyNumbering& numbering, const Execution& execution) {
  const ContextScope scope(context_);
  return key_passes::number(numbering, Passes{execution});
}

void CudaBackend::list_keys(const KeyListing& listing, const Execution& execution) {
  const ContextScope scope(context_);
  Passes{execution}.each(listing.numbering.batch.keys.count, key_passes::List{listing});
}

size_t CudaBackend::survey_keys(const KeySurvey& survey, const Execution& execution) {
  const ContextScope scope(context_);
  return key_passes::survey(survey, Passes{execution});
}

size_t CudaBackend::change_keys(const KeyChange& change, const Execution& execution) {
  const ContextScope scope(context_);
  return key_passes::change(change, Passes{execution});
}

}  // namespace wholestore::gpu
