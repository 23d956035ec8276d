#pragma once

#include <algorithm>

#include "common/views.hpp"
#include "cpu/prefetch.hpp"
#include "cpu/simd.hpp"

namespace wholestore::cpu {

// For rows of 129 to 256 bytes. Three lines in order would start the processor's own prefetcher,
// which then fetches far past the end of so short a row.
template <CacheLevel kLevel>
void prefetch_out_of_order(uintptr_t row, int64_t bytes) {
  const auto fetch = [=](int64_t at) { prefetch_line<kLevel>(reinterpret_cast<void*>(row + at)); };
  fetch(64), fetch(bytes - 1), fetch(0);
  // A row that is aligned to 8 bytes has no other lines below these sizes.
  if (bytes > 136) fetch(128);
  if (bytes > 200 && bytes != 256) fetch(192);
}

// Into the second-level cache, which can have more misses under way than the first. Past one page,
// the processor's own prefetcher has caught up.
inline void prefetch_row(const std::byte* row, int64_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(row);  // which may be null
  // Single numbers, such as a node's neighbours, are mostly in that cache already.
  if (bytes <= 8) return prefetch_line(row);
  if (bytes > 128 && bytes <= 256) return prefetch_out_of_order<CacheLevel::second>(address, bytes);
  const auto fetch = [=](int64_t at) {
    prefetch_line<CacheLevel::second>(reinterpret_cast<void*>(address + at));
  };
  const int64_t fetched = std::min<int64_t>(bytes, 4096);
  for (int64_t at = 0; at < fetched; at += kCacheLine) fetch(at);
  // Rows whose size is a power of two never straddle a cache line.
  if ((fetched & (fetched - 1)) != 0) fetch(fetched - 1);
}

inline constexpr int64_t kMostAhead = 96;

// Calls visit(i, row) for each i in [begin, end), and prefetch(row) `ahead` rows earlier.
// `locate(i)` gives the row's address, or null for none.
//
// Misses overlap only as far as the processor can look ahead, so rows are located a block at a
// time, and the loop that waits for them holds as few instructions as it can.
template <class Locate, class Prefetch, class Visit>
void visit_prefetched(int64_t begin, int64_t end, int64_t ahead, Locate&& locate,
                      Prefetch&& prefetch, Visit&& visit) {
  constexpr int64_t kBlock = 1024;
  std::byte* rows[kBlock + kMostAhead];
  for (int64_t first = begin; first < end; first += kBlock) {
    const int64_t count = std::min(kBlock, end - first);
    const int64_t located = std::min(count + ahead, end - first);
    for (int64_t k = 0; k < located; ++k) rows[k] = locate(first + k);
    std::fill(rows + located, rows + count + ahead, rows[located - 1]);
    for (int64_t k = 0; first == begin && k < ahead; ++k) prefetch(rows[k]);
    for (int64_t k = 0; k < count; ++k) {
      prefetch(rows[k + ahead]);
      visit(first + k, rows[k]);
    }
  }
}

// `visit_prefetched`, with whole rows prefetched.
template <class Locate, class Visit>
void visit_rows(int64_t row_bytes, int64_t begin, int64_t end, Locate&& locate, Visit&& visit) {
  // Single numbers, such as a node's neighbours, often share a cache line.
  const int64_t ahead = row_bytes <= 8 ? kMostAhead : std::clamp<int64_t>(6144 / row_bytes, 1, 64);
  const auto prefetch = [=](const std::byte* row) { prefetch_row(row, row_bytes); };
  visit_prefetched(begin, end, ahead, locate, prefetch, visit);
}

// Calls `body` with the size of a row, as a constant if it is a common narrow one.
template <class Body>
void with_row_size(int64_t bytes, Body&& body) {
  const auto is = [&]<int64_t Size>() {
    if (bytes == Size) body(std::integral_constant<int64_t, Size>{});
    return bytes == Size;
  };
  const auto any_of = [&]<int64_t... Sizes>() { return (is.template operator()<Sizes>() || ...); };
  if (!any_of.template operator()<4, 8, 16, 32, 64, 128, 256>()) body(bytes);
}

// Ids are checked again as they are used, since another thread or process may be writing them.
inline std::byte* row_or_null(const TableView& table, int64_t id) {
  return table.contains(id) ? table.row(id) : nullptr;
}

// `visit_rows` for the rows that ids name. Where a row takes one multiplication to find, finding it
// twice costs less than the pause in the misses while a block is located.
template <class Size, class Visit>
void visit_named_rows(const TableView table, Size row_bytes, const IdView ids, int64_t begin,
                      int64_t end, Visit&& visit) {
  if constexpr (!std::is_integral_v<Size>) {
    constexpr int64_t kAhead = Size{} <= 8 ? 96 : Size{} <= 128 ? 32 : 16;
    const auto visit_all = [&](const auto* id) {
      const auto base = reinterpret_cast<uintptr_t>(table.base);
      const auto prefetch = [&](int64_t i) {
        prefetch_row(reinterpret_cast<std::byte*>(base + static_cast<uint64_t>(id[i]) * Size{}),
                     Size{});
      };
      const auto visit_one = [&](int64_t i) {
        const int64_t row = id[i];
        if (!table.contains(row)) [[unlikely]]
          return visit(i, nullptr);
        std::byte* found = table.base + row * Size{};
        if (found == nullptr) __builtin_unreachable();
        visit(i, found);
      };
      int64_t i = begin;
      for (int64_t k = begin; k < std::min(end, begin + kAhead); ++k) prefetch(k);
      for (; i < end - kAhead; ++i) prefetch(i + kAhead), visit_one(i);
      for (; i < end; ++i) visit_one(i);
    };
    if (table.origins == nullptr) {
      return ids.wide ? visit_all(static_cast<const int64_t*>(ids.data))
                      : visit_all(static_cast<const int32_t*>(ids.data));
    }
  }
  visit_rows(row_bytes, begin, end, [&](int64_t i) { return row_or_null(table, ids[i]); }, visit);
}

// Calls visit(i, row) for each i in [begin, end) that `chosen(i)` picks, in their order.
template <class Chosen, class Visit>
void visit_chosen_rows(const TableView table, const IdView ids, int64_t begin, int64_t end,
                       Chosen&& chosen, Visit&& visit) {
  constexpr int64_t kBlock = 4096;
  int32_t picked[kBlock];
  for (int64_t block = begin; block < end; block += kBlock) {
    int64_t count = 0;
    for (int64_t i = block; i < std::min(block + kBlock, end); ++i) {
      picked[count] = static_cast<int32_t>(i);
      count += chosen(i);
    }
    const auto locate = [&](int64_t k) { return row_or_null(table, ids[picked[k]]); };
    visit_rows(table.row_bytes, 0, count, locate,
               [&](int64_t k, std::byte* row) { visit(int64_t{picked[k]}, row); });
  }
}

// Copies between Word and 2 * Word bytes.
template <int64_t Word>
inline void copy_ends(std::byte* to, const std::byte* from, int64_t bytes) {
  memcpy(to, from, Word);
  memcpy(to + bytes - Word, from + bytes - Word, Word);
}

// A call to memcpy costs as much as copying a narrow row.
inline void copy_row(std::byte* to, const std::byte* from, int64_t bytes) {
  if (bytes <= 8) {
    if (bytes >= 4) return copy_ends<4>(to, from, bytes);
    return bytes >= 2 ? copy_ends<2>(to, from, bytes) : copy_ends<1>(to, from, bytes);
  }
  if (bytes <= 16) return copy_ends<8>(to, from, bytes);
  if (bytes <= 32) return copy_ends<16>(to, from, bytes);
  if (bytes <= 64) return copy_ends<32>(to, from, bytes);
  if (bytes <= 128) return copy_ends<64>(to, from, bytes);
  memcpy(to, from, bytes);
}

// A mover copies or converts `count` units of a row.
struct ByteMover {
  static constexpr int64_t kFromSize = 1, kToSize = 1;

  template <class Simd>
  static void move(Simd, std::byte* to, const std::byte* from, int64_t count) {
    copy_row(to, from, count);
  }
};

template <class From, class To>
struct CastMover {
  using Source = From;
  static constexpr int64_t kFromSize = sizeof(From), kToSize = sizeof(To);

  template <class Simd>
  static void move(Simd, std::byte* to, const std::byte* from, int64_t count) {
    Simd::convert(reinterpret_cast<To*>(to), reinterpret_cast<const From*>(from), count);
  }
};

template <class Body>
void with_mover(Element from, Element to, Body&& body) {
  if (from == to) return body(ByteMover{});
  with_cast_types(from, to, [&]<class From, class To>(From, To) { body(CastMover<From, To>{}); });
}

}  // namespace wholestore::cpu
