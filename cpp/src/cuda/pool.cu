#include "cuda/batch.cuh"
#include "cuda/decode.cuh"
#include "cuda/gradient_sums.cuh"

// A team has one bag. One launch takes many lookups, as long as they have one dtype or codec.

namespace wholestore::gpu {
namespace {

using Lookups = Batch<PooledLookup, 14>;

// A reader loads N numbers of a row, from a column on. Its `alignment` is that of all rows, counted
// as if they held the numbers that it gives.
template <class Stored>
struct PlainReader {
  using Number = Stored;

  template <int N>
  struct Loaded {
    Pack<Number, N> pack;

    __device__ void load(const TableView&, const std::byte* row, int64_t column) {
      pack = Pack<Number, N>::load(row + column * sizeof(Number));
    }
    __device__ SumOf<Number> operator[](int k) const { return cast<SumOf<Number>>(pack.values[k]); }
  };

  WHOLESTORE_HD static int64_t width(const PooledLookup& lookup) {
    return lookup.table.row_bytes / sizeof(Number);
  }
  static uintptr_t alignment(const PooledLookup& lookup) {
    return alignment_bits(lookup.table.base, lookup.table.row_bytes);
  }
};

template <Codec kCodec>
struct CodedReader {
  using Number = float;

  template <int N>
  struct Loaded {
    uint32_t codes, first, second;  // the last two are the trailer's words

    __device__ void load(const TableView& table, const std::byte* row, int64_t column) {
      const std::byte* trailer = row + table.row_bytes - trailer_bytes(kCodec);
      codes = load_codes<kCodec, N>(row, static_cast<uint32_t>(column) / N);
      first = load_four_bytes<N>(trailer);
      if constexpr (trailer_bytes(kCodec) > 4) second = load_four_bytes<N>(trailer + 4);
    }
    __device__ float operator[](int k) const {
      return RowDecoder<kCodec>(first, second)(nth_code<kCodec>(codes, k));
    }
  };

  WHOLESTORE_HD static int64_t width(const PooledLookup& lookup) { return lookup.coded_width; }
  static uintptr_t alignment(const PooledLookup& lookup) {
    const TableView& table = lookup.table;
    return (alignment_bits(table.base, table.row_bytes) | width(lookup)) * sizeof(Number);
  }
};

// The row of the id at a position, or null where there is none to read.
__device__ const std::byte* row_at(const PooledLookup& lookup, int64_t position, BadId* report) {
  const int64_t id = lookup.ids[position], row = lookup.row_of(position);
  if (lookup.leaves_out(id)) return nullptr;
  if (lookup.table.contains(row)) return lookup.table.row(row);
  report_bad_id(report, id, lookup.id_bound);
  return nullptr;
}

// Returns the bag's size.
template <class Reader, int N, bool kMax>
__device__ int32_t pool_columns(const PooledLookup& lookup, int64_t bag, BagSpan span,
                                int64_t column, BadId* report) {
  using Number = typename Reader::Number;
  using Sum = SumOf<Number>;
  constexpr int kRowsInFlight = kMax && N > 4 ? 2 : 4;  // the winners take registers too
  const Sum* weights = kMax ? nullptr : static_cast<const Sum*>(lookup.weights);
  Sum sums[N] = {};
  int32_t winners[N], size = 0;
#pragma unroll
  for (int k = 0; k < N; ++k) winners[k] = -1;
#pragma unroll 1
  for (int64_t first = span.first; first < span.end; first += kRowsInFlight) {
    const std::byte* rows[kRowsInFlight];
    typename Reader::template Loaded<N> loaded[kRowsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      rows[i] = first + i < span.end ? row_at(lookup, first + i, report) : nullptr;
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (rows[i] != nullptr) loaded[i].load(lookup.table, rows[i], column);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (rows[i] == nullptr) continue;
      const Sum weight = weights != nullptr ? weights[first + i] : 1;
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const Sum value = loaded[i][k];
        if constexpr (!kMax) {
          sums[k] = size == 0 && weights == nullptr ? value : sums[k] + weight * value;
        } else if (size == 0 || value > sums[k]) {
          sums[k] = value;
          winners[k] = static_cast<int32_t>(first + i);
        }
      }
      ++size;
    }
  }
  const int64_t at = bag * Reader::width(lookup) + column;
  const bool averages = lookup.pooling == Pooling::mean && size > 0;
  Pack<Number, N> result;
#pragma unroll
  for (int k = 0; k < N; ++k) {
    result.values[k] = cast<Number>(averages ? sums[k] / static_cast<Sum>(size) : sums[k]);
    if (kMax && lookup.winners != nullptr) lookup.winners[at + k] = winners[k];
  }
  result.store(lookup.out + at * sizeof(Number));
  return size;
}

__device__ void count_rows(const PooledLookup& lookup, BagSpan span) {
  if (lookup.tally.counters == nullptr) return;
  unsigned long long own = 0, all = 0;
#pragma unroll 1
  for (int64_t i = span.first; i < span.end; ++i) {
    own += lookup.tally.owns(lookup.ids[i]);
    all += lookup.table.contains(lookup.ids[i]);
  }
  auto* stripe = lookup.tally.counters + blockIdx.x % Tally::kStripes * Tally::kStripeWords;
  if (own > 0) atomicAdd(stripe + Tally::kOwnRows, own);
  if (all > own) atomicAdd(stripe + Tally::kOtherRows, all - own);
}

template <class Reader, int N>
__global__ void __launch_bounds__(kBlockThreads, kUpdateThreads / kBlockThreads)
    pool_kernel(const __grid_constant__ Lookups lookups, Teams teams, BadId* report) {
  const int64_t end = (lookups.end - lookups.firsts[0]) << teams.shift;
#pragma unroll 1
  for (int64_t thread = first_item(); thread < end; thread += item_stride()) {
    const int64_t item = lookups.firsts[0] + (thread >> teams.shift);
    const int64_t index = lookups.index_of(item), bag = item - lookups.firsts[index];
    const PooledLookup& lookup = lookups.records[index];
    BagSpan span = lookup.span(bag);
    if (!lookup.fits(bag, span)) {
      report_bad_id(report, bag, BadId::kOffsets - 1);
      span = {0, 0};
    }
    const int64_t width = Reader::width(lookup);
    int32_t size = 0;
#pragma unroll 1
    for (int64_t column = teams.lane() * N; column < width; column += teams.size() * N) {
      size = lookup.pooling == Pooling::max
                 ? pool_columns<Reader, N, true>(lookup, bag, span, column, report)
                 : pool_columns<Reader, N, false>(lookup, bag, span, column, report);
    }
    if (teams.lane() != 0) continue;
    if (lookup.sizes != nullptr) lookup.sizes[bag] = size;
    count_rows(lookup, span);
  }
}

// By a search for each id, which stays in range even where the offsets are malformed.
__global__ void note_for_gradient_kernel(const __grid_constant__ Lookups lookups) {
#pragma unroll 1
  for (int64_t i = lookups.firsts[0] + first_item(); i < lookups.end; i += item_stride()) {
    const int64_t index = lookups.index_of(i), position = i - lookups.firsts[index];
    const PooledLookup& lookup = lookups.records[index];
    lookup.trained_ids[position] = lookup.trained_id(position);
    if (lookup.bag_of == nullptr) continue;
    int64_t bag = 0;
#pragma unroll 1
    for (int64_t count = lookup.bags; count > 1; count -= count / 2) {
      bag += lookup.span(bag + count / 2).first <= position ? count / 2 : 0;
    }
    lookup.bag_of[position] = static_cast<int32_t>(bag);
  }
}

}  // namespace

void CudaBackend::pool(std::span<const PooledLookup> lookups, const Execution& execution) {
  const ContextScope scope(context_);
  for (auto first = lookups.begin(), end = first; first != lookups.end(); first = end) {
    while (end != lookups.end() && end->reads_as(*first)) ++end;
    const std::span<const PooledLookup> alike(first, end);
    with_reader<PlainReader, CodedReader>(*first, [&](auto reader) {
      using Reader = typename decltype(reader)::type;
      using Number = typename Reader::Number;
      uintptr_t alignment = 0;
      int64_t widest = 1;
      for (const PooledLookup& lookup : alike) {
        alignment |= Reader::alignment(lookup) | alignment_bits(lookup.out, 0);
        widest = std::max(widest, Reader::width(lookup));
      }
      const auto launch = [&](auto n) {
        constexpr int N = decltype(n)::value;
        const Teams teams(ceil_div(widest, N));
        for_each_batch<Lookups>(
            alike, [](const PooledLookup& lookup) { return lookup.bags; },
            [&](const Lookups& batch, int64_t bags) {
              launch_items(pool_kernel<Reader, N>, bags * teams.size(), execution, batch, teams,
                           bad_id_);
            });
      };
      constexpr int kMost = 16 / sizeof(Number);
      if (alignment % 16 == 0) return launch(std::integral_constant<int, kMost>{});
      if constexpr (kMost > 4) {
        if (alignment % 8 == 0) return launch(std::integral_constant<int, 4>{});
      }
      launch(std::integral_constant<int, 1>{});
    });
  }
  for_each_batch<Lookups>(
      lookups, [](const PooledLookup& lookup) { return lookup.trained_ids ? lookup.ids.count : 0; },
      [&](const Lookups& batch, int64_t ids) {
        launch_items(note_for_gradient_kernel, ids, execution, batch);
      });
}

}  // namespace wholestore::gpu
