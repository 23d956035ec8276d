#include "cuda/move_rows.cuh"
#include "cuda/sorted_ids.cuh"

// An id's rows are added in the order of the call. Atomics would not hold across devices, and would
// give other bits on each run. So after a sort one thread adds up each word of each distinct id.

namespace wholestore::gpu {
namespace {

// That thread would wait for memory at each row. From this many equal ids on, a whole block loads
// the rows for it, and different blocks take the slices of a row.
constexpr int kLongRun = 64;
constexpr int kSliceWords = 8;
constexpr int kStageRows = kTileWords / kSliceWords;

struct Additions {
  TableView table;
  int64_t count;
  Keys sorted;
  const int32_t* order;
  const std::byte* values;
  Tiling tiling;

  __device__ bool starts_run(int64_t i) const { return i == 0 || sorted[i - 1] != sorted[i]; }
  __device__ bool has(int64_t i, int64_t id) const { return i < count && sorted[i] == id; }
  __device__ const std::byte* row(int64_t i) const { return values + order[i] * table.row_bytes; }
};

struct Slice {
  int32_t first, column;  // of the run, and of the row's words
};

template <class T, int N>
__device__ void add_words(Pack<T, N>& sum, const Pack<T, N>& term) {
#pragma unroll
  for (int k = 0; k < N; ++k) sum.values[k] = add(sum.values[k], term.values[k]);
}

template <class Words>
__device__ void add_short_run(const Additions& additions, int64_t i, int64_t id, int64_t column) {
  const int64_t offset = column * Words::kBytes;
  std::byte* target = additions.table.row(id) + offset;
  Words sum = Words::load(target);
  do {
    add_words(sum, Words::load(additions.row(i) + offset));
  } while (additions.has(++i, id));
  sum.store(target);
}

// Every thread of the block calls this. It loads a stage while the one before is added.
template <class Words>
__device__ void add_long_run(const Additions& additions, Slice slice) {
  __shared__ Word<Words::kBytes> stage[kTileWords];
  const int64_t id = additions.sorted[slice.first];
  const int64_t end = count_below(additions.sorted, additions.count, id + 1);
  const uint32_t column = slice.column + threadIdx.x % kSliceWords;
  const bool in_row = column < additions.tiling.row_words32.divisor;
  const bool adds = in_row && threadIdx.x < kSliceWords;
  const int64_t offset = int64_t{column} * Words::kBytes;
  Words sum = {}, loaded[kWordsPerThread] = {};
  if (adds) sum = Words::load(additions.table.row(id) + offset);
  int staged = 0;
#pragma unroll 1
  for (int64_t first = slice.first; first < end + kStageRows; first += kStageRows) {
#pragma unroll
    for (int k = 0; k < kWordsPerThread; ++k) {
      const int64_t i = first + (threadIdx.x + k * kBlockThreads) / kSliceWords;
      if (in_row && i < end) loaded[k] = Words::load(additions.row(i) + offset);
    }
#pragma unroll 4
    for (int row = 0; row < (adds ? staged : 0); ++row) {
      add_words(sum, bits_as<Words>(stage[row * kSliceWords + threadIdx.x]));
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kWordsPerThread; ++k) {
      stage[threadIdx.x + k * kBlockThreads] = bits_as<Word<Words::kBytes>>(loaded[k]);
    }
    staged = static_cast<int>(end - first < kStageRows ? end - first : kStageRows);
    __syncthreads();
  }
  if (adds) sum.store(additions.table.row(id) + offset);
}

template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads, 1024 / kBlockThreads)
    scatter_add_kernel(Additions additions, IdView ids, Tally tally, BadId* report) {
  using Words = Pack<T, N>;
  __shared__ Slice slices[kBlockThreads];
  __shared__ unsigned slice_count;
  const Tiling& tiling = additions.tiling;
  RowCount moved;
#pragma unroll 1
  for (int64_t word = first_item(); word - threadIdx.x < tiling.words; word += item_stride()) {
    if (threadIdx.x == 0) slice_count = 0;
    __syncthreads();
    if (word < tiling.words) {
      const int64_t i = tiling.row_words.quotient(word), id = additions.sorted[i];
      const int64_t column = word - i * tiling.row_words.divisor;
      // A slice is taken up some rows into its run, so that the slices fall to different blocks.
      const int64_t first = i - column % kLongRun;
      if (column == 0) moved.count(tally, additions.table, id);
      if (!additions.table.contains(id)) {
        report_bad_id(report, ids[additions.order[i]], additions.table.rows);
      } else if (additions.starts_run(i) && !additions.has(i + kLongRun - 1, id)) {
        add_short_run<Words>(additions, i, id, column);
      } else if (column % kSliceWords == 0 && first >= 0 && additions.sorted[first] == id &&
                 additions.starts_run(first) && additions.has(first + kLongRun - 1, id)) {
        slices[atomicAdd(&slice_count, 1u)] = {static_cast<int32_t>(first),
                                               static_cast<int32_t>(column)};
      }
    }
    __syncthreads();
    for (unsigned n = 0; n < slice_count; ++n) add_long_run<Words>(additions, slices[n]);
    __syncthreads();  // before the count is cleared
  }
  moved.report(tally);
}

}  // namespace

size_t CudaBackend::scatter_add(const TableView& table, IdView ids, const std::byte* values,
                                const Execution& execution) {
  const ContextScope scope(context_);
  if (table.row_bytes == 0 || ids.count == 0) {
    check_ids(table, ids, {}, bad_id_, execution);
    return kDone;
  }
  Workspace workspace(execution);
  const SortedIds sorted(workspace, ids.count, table.rows);
  int32_t* order = workspace.take<int32_t>(ids.count);
  if (!workspace.fits()) return workspace.needed();

  sorted.sort(ids, order, execution);
  with_number_type(table.element, [&](auto number) {
    using T = decltype(number);
    const uintptr_t alignment =
        alignment_bits(table.base, table.row_bytes) | alignment_bits(values, 0);
    // Each element takes a register of its own, and more than four bytes would spill.
    with_pack_size<sizeof(T) == 1 ? 4 : 16 / sizeof(T)>(alignment / sizeof(T), [&](auto n) {
      constexpr int N = decltype(n)::value;
      const Tiling tiling(ids.count, table.width() / N);
      const Additions additions{table, ids.count, sorted.keys(), order, values, tiling};
      launch_items(scatter_add_kernel<T, N>, tiling.words, execution, additions, ids,
                   execution.tally, bad_id_);
    });
  });
  return kDone;
}

}  // namespace wholestore::gpu
