#include "cuda/decode.cuh"
#include "cuda/gradient_sums.cuh"

// A team has one bag. One launch takes all the features of a reader.

namespace wholestore::gpu {
namespace {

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

  static uintptr_t alignment(const TableView& table) {
    return alignment_bits(table.base, table.row_bytes);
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

  static uintptr_t alignment(const TableView& table) {
    return alignment_bits(table.base, table.row_bytes) * sizeof(Number);
  }
};

// Whether the id at a position is in its bag. `row` stays null where it reads as zeros.
__device__ bool find_row(const PooledLookup& lookup, const Feature& feature, int64_t position,
                         const std::byte*& row, BadId* report) {
  const int64_t id = lookup.call.bags.ids[position];
  if (feature.leaves_out(id)) return false;
  if (!feature.allows(id)) {
    report_bad_id(report, id, feature.id_bound);
    return false;
  }
  const int64_t slot = lookup.row_of(feature, position, id);
  if (lookup.rows(feature).contains(slot)) row = lookup.rows(feature).row(slot);
  return true;
}

template <class Number, int N>
__device__ void store_result(const PooledLookup& lookup, int64_t at, const Pack<Number, N>& pack) {
  if (lookup.out.element == lookup.element)
    return pack.store(lookup.out.data + at * sizeof(Number));
#pragma unroll
  for (int k = 0; k < N; ++k) {
    const float value = cast<float>(pack.values[k]);
    if (lookup.out.element == Element::f32) {
      reinterpret_cast<float*>(lookup.out.data)[at + k] = value;
    } else {
      reinterpret_cast<double*>(lookup.out.data)[at + k] = value;
    }
  }
}

// `at` is where the bag's row begins in the result. Returns the bag's size.
template <class Reader, int N, bool kMax>
__device__ int32_t pool_columns(const PooledLookup& lookup, const Feature& feature, int64_t at,
                                BagSpan span, int64_t column, BadId* report) {
  using Number = typename Reader::Number;
  using Sum = SumOf<Number>;
  constexpr int kRowsInFlight = kMax && N > 4 ? 2 : 4;  // the winners take registers too
  const Bags& bags = lookup.call.bags;
  const bool weighted = !kMax && bags.weights != nullptr && feature.pooling == Pooling::sum;
  Sum sums[N] = {};
  int32_t winners[N], size = 0;
#pragma unroll
  for (int k = 0; k < N; ++k) winners[k] = kMax ? -1 : kEveryIdWins;
#pragma unroll 1
  for (int64_t first = span.first; first < span.end; first += kRowsInFlight) {
    const std::byte* rows[kRowsInFlight] = {};
    typename Reader::template Loaded<N> loaded[kRowsInFlight] = {};
    unsigned in_bag = 0;
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (first + i < span.end && find_row(lookup, feature, first + i, rows[i], report)) {
        in_bag |= 1u << i;
      }
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (rows[i] != nullptr) loaded[i].load(lookup.rows(feature), rows[i], column);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if ((in_bag >> i & 1) == 0) continue;
      const Sum weight = weighted ? bags.weight<Sum>(first + i) : 1;
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const Sum value = loaded[i][k];
        if constexpr (!kMax) {
          sums[k] = size == 0 && !weighted ? value : sums[k] + weight * value;
        } else if (size == 0 || value > sums[k]) {
          sums[k] = value;
          winners[k] = static_cast<int32_t>(first + i);
        }
      }
      ++size;
    }
  }
  const bool averages = feature.pooling == Pooling::mean && size > 0;
  Pack<Number, N> result;
#pragma unroll
  for (int k = 0; k < N; ++k) {
    result.values[k] = cast<Number>(averages ? sums[k] / static_cast<Sum>(size) : sums[k]);
    if (lookup.winners != nullptr) lookup.winners[at + column + k] = winners[k];
  }
  store_result(lookup, at + column, result);
  return size;
}

__device__ void count_rows(const PooledLookup& lookup, const Feature& feature, BagSpan span) {
  if (lookup.buffered || feature.tally.counters == nullptr) return;
  unsigned long long own = 0, all = 0;
#pragma unroll 1
  for (int64_t i = span.first; i < span.end; ++i) {
    const int64_t row = lookup.row_of(feature, i, lookup.call.bags.ids[i]);
    own += feature.tally.owns(row);
    all += feature.rows.contains(row);
  }
  auto* stripe = feature.tally.counters + blockIdx.x % Tally::kStripes * Tally::kStripeWords;
  if (own > 0) atomicAdd(stripe + Tally::kOwnRows, own);
  if (all > own) atomicAdd(stripe + Tally::kOtherRows, all - own);
}

template <class Reader, int N>
__global__ void __launch_bounds__(kBlockThreads, kUpdateThreads / kBlockThreads)
    pool_kernel(const __grid_constant__ PooledLookup lookup, Teams teams, BadId* report) {
  const PackedBags& call = lookup.call;
  const int64_t end = (lookup.end_bag - lookup.first_bag) << teams.shift;
#pragma unroll 1
  for (int64_t thread = first_item(); thread < end; thread += item_stride()) {
    const int64_t bag = lookup.first_bag + (thread >> teams.shift), index = call.index_of(bag);
    const Feature& feature = call.feature(index);
    if (feature.reader != lookup.reader) continue;
    BagSpan span = call.bags.span(bag);
    if (!call.bags.fits(bag, span) || !feature.takes(span)) {
      report_bad_id(report, bag, BadId::kOffsets - 1);
      span = {0, 0};
    }
    if (teams.lane() == 0) count_rows(lookup, feature, span);
    const int64_t cell = call.cell(index, bag);
    int32_t size = 0;
#pragma unroll 1
    for (int64_t column = teams.lane() * N; column < feature.width; column += teams.size() * N) {
      const int64_t at = cell * call.unit;
      size = feature.pooling == Pooling::max
                 ? pool_columns<Reader, N, true>(lookup, feature, at, span, column, report)
                 : pool_columns<Reader, N, false>(lookup, feature, at, span, column, report);
    }
    if (teams.lane() != 0 || lookup.divisors == nullptr) continue;
    if (feature.pooling == Pooling::none && size > 0) {
      size = !feature.is_padding(call.bags.ids[span.first]);
    }
#pragma unroll 1
    for (int64_t k = 0; k < feature.cells; ++k) lookup.divisors[cell + k] = feature.divisor(size);
  }
}

}  // namespace

void CudaBackend::pool(const PooledLookup& lookup, std::span<const Feature> features,
                       const Execution& execution) {
  const ContextScope scope(context_);
  with_reader<PlainReader, CodedReader>(lookup, [&](auto reader) {
    using Reader = typename decltype(reader)::type;
    using Number = typename Reader::Number;
    uintptr_t alignment = alignment_bits(lookup.out.data, lookup.call.unit * sizeof(Number));
    int64_t widest = 1;
    for (const Feature& feature : features) {
      if (feature.reader != lookup.reader) continue;
      alignment |= Reader::alignment(lookup.rows(feature));
      widest = std::max(widest, feature.width);
    }
    const auto launch = [&](auto n) {
      constexpr int N = decltype(n)::value;
      const Teams teams(ceil_div(widest, N));
      launch_items(pool_kernel<Reader, N>, (lookup.end_bag - lookup.first_bag) * teams.size(),
                   execution, lookup, teams, bad_id_);
    };
    constexpr int kMost = 16 / sizeof(Number);
    if (alignment % 16 == 0) return launch(std::integral_constant<int, kMost>{});
    if constexpr (kMost > 4) {
      if (alignment % 8 == 0) return launch(std::integral_constant<int, 4>{});
    }
    launch(std::integral_constant<int, 1>{});
  });
}

}  // namespace wholestore::gpu
