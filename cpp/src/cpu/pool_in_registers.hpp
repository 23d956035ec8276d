#pragma once

#include "common/pooling.hpp"
#include "cpu/decode.hpp"
#include "cpu/row_access.hpp"

namespace wholestore::cpu {

// Stands for the row of an id that has none. Only common widths are read from it.
alignas(kCacheLine) inline constexpr std::byte kZeroRow[128 * sizeof(float)] = {};

// Some bags of one feature. The loops take it by value, so that no store can seem to change it.
struct FeatureRun {
  PooledLookup lookup;
  Feature feature;
  TableView rows;
  int64_t begin, end;
  int64_t first_cell, cell_step;

  FeatureRun(const PooledLookup& of, int64_t index, int64_t first_bag, int64_t end_bag)
      : lookup(of),
        feature(of.call.feature(index)),
        rows(of.rows(feature)),
        begin(first_bag),
        end(end_bag),
        first_cell(of.call.cell(index, first_bag)),
        cell_step(of.call.cell_step(index)) {}

  const Bags& bags() const { return lookup.call.bags; }
  bool weighted() const { return bags().weights != nullptr && feature.pooling == Pooling::sum; }
  int64_t cell(int64_t bag) const { return first_cell + (bag - begin) * cell_step; }

  // An id's row, or null for padding.
  const std::byte* locate(int64_t position) const {
    const int64_t id = bags().ids[position];
    if (feature.leaves_out(id)) return nullptr;
    const int64_t row = lookup.row_of(feature, position, id);
    return rows.contains(row) ? rows.row(row) : kZeroRow;
  }

  void note_size(int64_t bag, int32_t size) const {
    if (lookup.divisors == nullptr) return;
    if (feature.pooling == Pooling::none && feature.has_padding) {
      size = bags().ids[bags().span(bag).first] != feature.padding;
    }
    for (int64_t k = 0; k < feature.cells; ++k) {
      lookup.divisors[cell(bag) + k] = feature.divisor(size);
    }
  }
};

using Lanes = float __attribute__((vector_size(32), aligned(4), may_alias));

// The formats of rows that add up in registers. Each has kWidth numbers in kBytes.
template <int kNumbers>
struct FloatRow {
  static constexpr int64_t kWidth = kNumbers, kBytes = kWidth * sizeof(float);
  static constexpr int64_t kAhead = 32 * 64 / kWidth;

  static void add(Lanes* sums, const std::byte* row) {
#pragma GCC unroll 16
    for (int k = 0; k < kWidth / 8; ++k) sums[k] += reinterpret_cast<const Lanes*>(row)[k];
  }
};

#ifdef __x86_64__
template <int kNumbers>
struct Int8Row {
  static constexpr int64_t kWidth = kNumbers, kBytes = coded_bytes(Codec::int8, kWidth);
  static constexpr int64_t kAhead = 32;

  WHOLESTORE_AVX2 static void add(Lanes* sums, const std::byte* row) {
    const auto decoder = decoder_of<Codec::int8>(row, kBytes);
#pragma GCC unroll 16
    for (int k = 0; k < kWidth / 8; ++k) sums[k] += decode_eight(decoder, row + 8 * k);
  }
};
#endif

// For rows that are aligned to 8 bytes.
template <int64_t kBytes>
void prefetch_bytes(uintptr_t first) {
  if (kBytes > 128 && kBytes <= 256) return prefetch_out_of_order<CacheLevel::first>(first, kBytes);
  for (int64_t at = 0; at < kBytes - 8; at += kCacheLine) {
    prefetch_line(reinterpret_cast<void*>(first + at));
  }
  if (kBytes % kCacheLine != 0) prefetch_line(reinterpret_cast<void*>(first + kBytes - 1));
}

// The sums or means of some bags.
template <class Row, class Locate>
void sum_in_registers(const FeatureRun& run, const Locate locate) {
  constexpr int kVectors = Row::kWidth / 8;
  constexpr int64_t kAhead = Row::kAhead, kBagsAhead = 8, kSumBytes = Row::kWidth * sizeof(float);
  const auto prefetch = [&](int64_t i) {
    prefetch_bytes<Row::kBytes>(reinterpret_cast<uintptr_t>(locate(i)));
  };
  const Bags bags = run.bags();
  const int64_t first = bags.span(run.begin).first, last = bags.span(run.end - 1).end - 1;
  for (int64_t i = first; i < first + kAhead && i <= last; ++i) prefetch(i);
  const int64_t cell_bytes = run.lookup.call.unit * sizeof(float);
  const int64_t step = run.cell_step * cell_bytes, end = run.end;
  const bool divides = run.feature.pooling == Pooling::mean;
  std::byte* out = run.lookup.out.data + run.first_cell * cell_bytes;
  for (int64_t bag = run.begin; bag < end; ++bag, out += step) {
    // The processor's own prefetcher does not follow rows that lie a sample apart.
    if (step != kSumBytes) {
      prefetch_bytes<kSumBytes>(reinterpret_cast<uintptr_t>(out) + kBagsAhead * step);
    }
    Lanes sums[kVectors];
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; ++k) sums[k] = -Lanes{};  // which plus a number is that number
    int32_t size = 0;
    for (auto [i, past] = bags.span(bag); i < past; ++i) {
      prefetch(std::min(i + kAhead, last));
      const std::byte* row = locate(i);
      if (row == nullptr) continue;
      Row::add(sums, row);
      ++size;
    }
    auto* result = reinterpret_cast<Lanes*>(out);
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; ++k) {
      result[k] = size == 0 ? Lanes{} : divides ? sums[k] / static_cast<float>(size) : sums[k];
    }
    run.note_size(bag, size);
  }
}

// Each loop is a function of its own, in which the compiler finds registers for all that it uses.
template <class Row>
void sum_bags(InstructionSet set, const FeatureRun& run) {
  const auto sum_with = [&](auto locate) {
    with_instruction_set(set, [&](auto) { sum_in_registers<Row>(FeatureRun(run), locate); });
  };
  const IdView ids = run.bags().ids;
  if (ids.wide && !run.feature.has_padding && !run.lookup.has_slots() && !run.rows.origins) {
    return sum_with(
        [base = run.rows.base, wide = static_cast<const int64_t*>(ids.data)](int64_t i) {
          const std::byte* row = base + wide[i] * Row::kBytes;
          if (row == nullptr) __builtin_unreachable();
          return row;
        });
  }
  sum_with([run](int64_t i) { return run.locate(i); });
}

// Pools the bags if they have a common width and no weights, and says whether it did.
template <template <int> class Row>
bool pool_common_widths(InstructionSet set, const FeatureRun& run) {
  if (run.lookup.out.element != Element::f32 || run.lookup.winners != nullptr) return false;
  if (run.feature.pooling == Pooling::max || run.weighted()) return false;
  const auto is = [&]<int kWidth>() {
    if (run.feature.width == kWidth) sum_bags<Row<kWidth>>(set, run);
    return run.feature.width == kWidth;
  };
  const auto any_of = [&]<int... kWidths>() { return (is.template operator()<kWidths>() || ...); };
  return any_of.template operator()<16, 32, 64, 128>();
}

}  // namespace wholestore::cpu
