#include "cpu/backend.hpp"
#include "cpu/decode.hpp"
#include "cpu/pool_in_registers.hpp"
#include "cpu/row_access.hpp"
#include "cpu/tally.hpp"

namespace wholestore::cpu {
namespace {

constexpr int64_t kColumns = 512;  // at a time, so that the sums stay in the first-level cache

// A reader gives `count` numbers of a row, from a column on, as something to index.
template <class Stored>
struct PlainReader {
  using Number = Stored;

  const Number* read(Portable, const TableView&, const std::byte* row, int64_t column, int64_t) {
    return reinterpret_cast<const Number*>(row) + column;
  }
};

// The compiler does not find the processor's own conversion by itself.
template <>
struct PlainReader<Half> {
  using Number = Half;

  const float* read(auto simd, const TableView&, const std::byte* row, int64_t column,
                    int64_t count) {
    simd.convert(widened, reinterpret_cast<const Half*>(row) + column, count);
    return widened;
  }

  alignas(kCacheLine) float widened[kColumns];
};

template <Codec kCodec>
struct CodedReader {
  using Number = float;

  struct Numbers {
    RowDecoder<kCodec> decoder;
    const uint8_t* codes;

    float operator[](int64_t i) const { return decoder(codes[i]); }
  };

  Numbers read(Portable, const TableView& table, const std::byte* row, int64_t column,
               int64_t count) {
    const uint8_t* codes = codes_at<kCodec>(row, column);
    if constexpr (kCodec == Codec::int4) {  // since loops over half bytes are not vectorised well
      for_each_code<kCodec>(codes, count, [&](int64_t i, uint8_t code) { unpacked[i] = code; });
      codes = unpacked;
    }
    return {decoder_of<kCodec>(row, table.row_bytes), codes};
  }

  alignas(kCacheLine) uint8_t unpacked[kColumns];
};

struct Zeros {
  float operator[](int64_t) const { return 0; }
};

// Pools some columns of the bags of one thread, whose rows it is given in order.
template <class Reader>
class BagPooler {
 public:
  using Number = typename Reader::Number;
  using Sum = SumOf<Number>;

  BagPooler(const FeatureRun& run, int64_t column, int64_t count)
      : run_(run), bag_(run.begin), column_(column), count_(count) {}

  // Ends the bags that come before this position. `row` is null for padding.
  void add(auto simd, int64_t position, const std::byte* row) {
    while (position >= end_) end_bag();
    if (row == nullptr) [[unlikely]]
      return;
    if (row == kZeroRow) [[unlikely]]
      return add(position, Zeros{});
    add(position, reader_.read(simd, run_.rows, row, column_, count_));
  }

  void finish() {
    while (bag_ < run_.end) end_bag();
  }

 private:
  void add(int64_t position, const auto values) {
    Sum* __restrict sums = sums_;
    if (run_.feature.pooling == Pooling::max) {
      for (int64_t i = 0; i < count_; ++i) {
        const bool wins = size_ == 0 || cast<Sum>(values[i]) > sums[i];
        sums[i] = wins ? cast<Sum>(values[i]) : sums[i];
        winners_[i] = wins ? static_cast<int32_t>(position) : winners_[i];
      }
    } else if (weighted_) {
      const Sum weight = run_.bags().template weight<Sum>(position);
      if (size_ == 0) std::fill_n(sums, count_, Sum{0});
      for (int64_t i = 0; i < count_; ++i) sums[i] += weight * cast<Sum>(values[i]);
    } else if (size_ == 0) {
      for (int64_t i = 0; i < count_; ++i) sums[i] = cast<Sum>(values[i]);
    } else {
      for (int64_t i = 0; i < count_; ++i) sums[i] += cast<Sum>(values[i]);
    }
    ++size_;
  }

  // Rounded to the table's type first, so that a result does not depend on the other features.
  template <class Out>
  void write(int64_t at) {
    Out* __restrict out = reinterpret_cast<Out*>(run_.lookup.out.data) + at;
    for (int64_t i = 0; i < count_; ++i) out[i] = cast<Out>(cast<Number>(sums_[i]));
  }

  void end_bag() {
    const PooledLookup& lookup = run_.lookup;
    const int64_t at = run_.cell(bag_) * lookup.call.unit + column_;
    if (size_ == 0) {
      std::fill_n(sums_, count_, Sum{0});
      std::fill_n(winners_, count_, -1);
    } else if (run_.feature.pooling == Pooling::mean) {
      for (int64_t i = 0; i < count_; ++i) sums_[i] /= static_cast<Sum>(size_);
    }
    if (lookup.out.element == lookup.element) [[likely]] {
      write<Number>(at);
    } else {
      lookup.out.element == Element::f32 ? write<float>(at) : write<double>(at);
    }
    if (lookup.winners != nullptr) {
      if (run_.feature.pooling != Pooling::max) std::fill_n(winners_, count_, kEveryIdWins);
      std::copy_n(winners_, count_, lookup.winners + at);
    }
    run_.note_size(bag_, size_);
    size_ = 0;
    if (++bag_ < run_.end) end_ = run_.bags().span(bag_).end;
  }

  const FeatureRun run_;
  int64_t bag_;
  const int64_t column_;
  const int64_t count_;
  int64_t end_ = run_.bags().span(bag_).end;
  const bool weighted_ = run_.weighted();
  int32_t size_ = 0;
  Reader reader_;
  alignas(kCacheLine) Sum sums_[kColumns];
  alignas(kCacheLine) int32_t winners_[kColumns];
};

template <class Reader>
void pool_bags(auto simd, const FeatureRun run) {
  const int64_t width = run.feature.width;
  const int64_t first = run.bags().span(run.begin).first, end = run.bags().span(run.end - 1).end;
  const bool by_id = !run.feature.has_padding && !run.lookup.has_slots();
  const auto locate = [&, by_id, rows = run.rows, ids = run.bags().ids](int64_t i) {
    return by_id ? rows.row(ids[i]) : const_cast<std::byte*>(run.locate(i));
  };
  for (int64_t column = 0; column < width; column += kColumns) {
    BagPooler<Reader> pooler(run, column, std::min(kColumns, width - column));
    visit_rows(run.rows.row_bytes, first, end, locate,
               [&](int64_t i, const std::byte* row) { pooler.add(simd, i, row); });
    pooler.finish();
  }
}

// Says whether the bags were of a kind that adds up in registers.
template <class Reader>
bool pool_in_registers(InstructionSet set, const FeatureRun& run) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<Reader, CodedReader<Codec::int8>>) {
    const bool unpadded = run.rows.row_bytes == coded_bytes(Codec::int8, run.feature.width);
    return has_avx2(set) && unpadded && pool_common_widths<Int8Row>(set, run);
  }
#endif
  return std::is_same_v<Reader, PlainReader<float>> && pool_common_widths<FloatRow>(set, run);
}

IdView slice(IdView ids, int64_t first, int64_t end) {
  return {static_cast<const std::byte*>(ids.data) + first * (ids.wide ? 8 : 4), end - first,
          ids.wide};
}

// Checks and counts the ids of a feature's bags, and returns how many they are.
int64_t check_feature(InstructionSet set, const PooledLookup& lookup, int64_t index) {
  const Bags bags = lookup.call.bags;
  const Feature feature = lookup.call.feature(index);
  const int64_t begin = lookup.call.first_bag(index), end = lookup.call.first_bag(index + 1);
  if (begin == end) return 0;
  for (int64_t bag = begin; bag < end; ++bag) {
    const BagSpan span = bags.span(bag);
    if (!bags.fits(bag, span) || !feature.takes(span)) throw_bad_offsets(bag);
  }
  const int64_t first = bags.span(begin).first, past = bags.span(end - 1).end;
  if (!lookup.has_slots()) {
    check_and_count(set, slice(bags.ids, first, past), feature.id_bound, feature.tally);
  } else if (feature.id_bound != Feature::kKeys) {
    check_ids(set, slice(bags.ids, first, past), feature.id_bound);
  } else if (!lookup.buffered) {
    count_rows(set, slice(lookup.slots, first - lookup.first_slot, past - lookup.first_slot),
               feature.tally);
  }
  return past - first;
}

}  // namespace

void CpuBackend::pool(const PooledLookup& lookup, std::span<const Feature> features,
                      const Execution& execution) {
  const PackedBags& call = lookup.call;
  const int64_t bags = lookup.end_bag - lookup.first_bag;
  if (bags == 0) return;
  const auto for_each_feature = [&](int64_t begin, int64_t end, auto&& body) {
    for (int64_t index = call.index_of(begin); call.first_bag(index) < end; ++index) {
      const int64_t first = std::max(begin, call.first_bag(index));
      const int64_t past = std::min(end, call.first_bag(index + 1));
      if (features[index].reader == lookup.reader && first < past) body(index, first, past);
    }
  };
  int64_t bytes = 0;
  for_each_feature(lookup.first_bag, lookup.end_bag, [&](int64_t index, int64_t, int64_t) {
    bytes += check_feature(instructions_, lookup, index) * lookup.rows(features[index]).row_bytes;
  });

  // Threads share out the bags of all features, so that many small ones keep them busy too.
  const int64_t grain = rows_per_task(1 + bytes / bags);
  parallel_for(execution.threads, bags, grain, [&](int64_t begin, int64_t end) {
    const auto pool_with = [&]<class Reader>(std::type_identity<Reader>) {
      for_each_feature(lookup.first_bag + begin, lookup.first_bag + end,
                       [&](int64_t index, int64_t first, int64_t past) {
                         const FeatureRun run(lookup, index, first, past);
                         if (pool_in_registers<Reader>(instructions_, run)) return;
                         with_instruction_set(instructions_,
                                              [&](auto simd) { pool_bags<Reader>(simd, run); });
                       });
    };
    with_reader<PlainReader, CodedReader>(lookup, pool_with);
  });
}

}  // namespace wholestore::cpu
