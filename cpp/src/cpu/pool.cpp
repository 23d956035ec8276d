#include "cpu/backend.hpp"
#include "cpu/decode.hpp"
#include "cpu/pool_floats.hpp"
#include "cpu/row_access.hpp"
#include "cpu/tally.hpp"

namespace wholestore::cpu {
namespace {

constexpr int64_t kColumns = 512;  // at a time, so that the sums stay in the first-level cache

// A reader gives `count` numbers of a row, from a column on, as something to index.
template <class Stored>
struct PlainReader {
  using Number = Stored;

  static int64_t width(const PooledLookup& lookup) { return lookup.table.width(); }

  const Number* read(Portable, const TableView&, const std::byte* row, int64_t column, int64_t) {
    return reinterpret_cast<const Number*>(row) + column;
  }
};

// The compiler does not find the processor's own conversion by itself.
template <>
struct PlainReader<Half> {
  using Number = Half;

  static int64_t width(const PooledLookup& lookup) { return lookup.table.width(); }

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

  static int64_t width(const PooledLookup& lookup) { return lookup.coded_width; }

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

// Pools some columns of the bags of one thread, whose rows it is given in order.
template <class Reader>
class BagPooler {
 public:
  using Number = typename Reader::Number;
  using Sum = SumOf<Number>;

  BagPooler(const PooledLookup& lookup, int64_t first_bag, int64_t column, int64_t count)
      : lookup_(lookup), bag_(first_bag), column_(column), count_(count) {}

  // Ends the bags that come before this position. `row` is null for padding.
  void add(auto simd, int64_t position, const std::byte* row) {
    while (position >= end_) end_bag();
    if (row == nullptr) return;
    const auto values = reader_.read(simd, lookup_.table, row, column_, count_);
    Sum* __restrict sums = sums_;
    if (lookup_.pooling == Pooling::max) {
      for (int64_t i = 0; i < count_; ++i) {
        const bool wins = size_ == 0 || cast<Sum>(values[i]) > sums[i];
        sums[i] = wins ? cast<Sum>(values[i]) : sums[i];
        winners_[i] = wins ? static_cast<int32_t>(position) : winners_[i];
      }
    } else if (lookup_.weights != nullptr) {
      const Sum weight = static_cast<const Sum*>(lookup_.weights)[position];
      if (size_ == 0) std::fill_n(sums, count_, Sum{0});
      for (int64_t i = 0; i < count_; ++i) sums[i] += weight * cast<Sum>(values[i]);
    } else if (size_ == 0) {
      for (int64_t i = 0; i < count_; ++i) sums[i] = cast<Sum>(values[i]);
    } else {
      for (int64_t i = 0; i < count_; ++i) sums[i] += cast<Sum>(values[i]);
    }
    ++size_;
  }

  void finish(int64_t end_of_bags) {
    while (bag_ < end_of_bags) end_bag();
  }

 private:
  void end_bag() {
    const int64_t at = bag_ * Reader::width(lookup_) + column_;
    if (size_ == 0) {
      std::fill_n(sums_, count_, Sum{0});
      std::fill_n(winners_, count_, -1);
    } else if (lookup_.pooling == Pooling::mean) {
      for (int64_t i = 0; i < count_; ++i) sums_[i] /= static_cast<Sum>(size_);
    }
    Number* __restrict out = reinterpret_cast<Number*>(lookup_.out) + at;
    for (int64_t i = 0; i < count_; ++i) out[i] = cast<Number>(sums_[i]);
    if (lookup_.winners != nullptr) std::copy_n(winners_, count_, lookup_.winners + at);
    if (lookup_.sizes != nullptr) lookup_.sizes[bag_] = size_;
    size_ = 0;
    if (++bag_ < lookup_.bags) end_ = lookup_.span(bag_).end;
  }

  const PooledLookup lookup_;
  int64_t bag_;
  const int64_t column_;
  const int64_t count_;
  int64_t end_ = lookup_.span(bag_).end;
  int32_t size_ = 0;
  Reader reader_;
  alignas(kCacheLine) Sum sums_[kColumns];
  alignas(kCacheLine) int32_t winners_[kColumns];
};

template <class Reader>
void pool_bags(auto simd, const PooledLookup lookup, int64_t begin, int64_t end) {
  const int64_t width = Reader::width(lookup);
  const auto locate = [&](int64_t i) {
    return lookup.leaves_out(lookup.ids[i]) ? nullptr : lookup.table.row(lookup.row_of(i));
  };
  if constexpr (std::is_same_v<Reader, PlainReader<float>>) {
    if (pool_common_floats(lookup, begin, end)) return;
  }
  for (int64_t column = 0; column == 0 || column < width; column += kColumns) {
    BagPooler<Reader> pooler(lookup, begin, column, std::min(kColumns, width - column));
    visit_rows(lookup.table.row_bytes, lookup.span(begin).first, lookup.span(end - 1).end, locate,
               [&](int64_t i, const std::byte* row) { pooler.add(simd, i, row); });
    pooler.finish(end);
  }
}

void note_for_gradient(const PooledLookup& lookup, int64_t begin, int64_t end) {
  for (int64_t bag = begin; bag < end && lookup.trained_ids != nullptr; ++bag) {
    const auto [first, past] = lookup.span(bag);
    for (int64_t i = first; i < past; ++i) lookup.trained_ids[i] = lookup.trained_id(i);
    if (lookup.bag_of != nullptr) std::fill(lookup.bag_of + first, lookup.bag_of + past, bag);
  }
}

}  // namespace

void CpuBackend::pool(std::span<const PooledLookup> lookups, const Execution& execution) {
  int64_t bags = 0, bytes = 0;
  for (const PooledLookup& lookup : lookups) {
    check_and_count(instructions_, lookup.ids, lookup.id_bound, lookup.tally);
    for (int64_t bag = 0; bag < lookup.bags; ++bag) {
      if (!lookup.fits(bag, lookup.span(bag))) throw_bad_offsets(bag);
    }
    bags += lookup.bags;
    bytes += lookup.ids.count * lookup.table.row_bytes;
  }

  // Threads share out the bags of all lookups, so that many small ones keep them busy too.
  const int64_t grain = rows_per_task(1 + bytes / std::max<int64_t>(bags, 1));
  parallel_for(execution.threads, bags, grain, [&](int64_t begin, int64_t end) {
    for (const PooledLookup& lookup : lookups) {
      const int64_t first = std::max<int64_t>(begin, 0), past = std::min(end, lookup.bags);
      begin -= lookup.bags;
      end -= lookup.bags;
      if (first >= past) continue;
      const auto pool_with = [&]<class Reader>(std::type_identity<Reader>) {
        with_instruction_set(instructions_,
                             [&](auto simd) { pool_bags<Reader>(simd, lookup, first, past); });
      };
      with_reader<PlainReader, CodedReader>(lookup, pool_with);
      note_for_gradient(lookup, first, past);
    }
  });
}

}  // namespace wholestore::cpu
