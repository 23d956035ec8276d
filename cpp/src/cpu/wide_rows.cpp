#include "cpu/wide_rows.hpp"

#include <utility>

#include "cpu/row_access.hpp"

namespace wholestore::cpu {

#ifdef __x86_64__
namespace {

constexpr int64_t kRowsAhead = 16;

// A loop's stores, and how many lines of a coming row it prefetches into the first-level cache.
// After two or three, the processor's own prefetcher brings the rest, and more would queue up.
struct CopyForm {
  bool streams;
  int lines;  // or 0 for all
};

constexpr CopyForm kPlain{false, 2}, kStreamed{true, 3}, kStreamedWhole{true, 0};

// Writes whole cache lines, except where two rows share one.
template <class Simd, bool kStreams>
void copy_wide_row(std::byte* to, const std::byte* from, int64_t bytes) {
  const int64_t head = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
  const auto stream = [&](int64_t at, int64_t end) {
    for (; at < end; at += 16) Simd::stream(to + at, from + at, 16);
  };
  if (head > 0) kStreams ? stream(0, head) : Simd::copy_line(to, from, false);
  const int64_t last = bytes - kCacheLine;
  int64_t at = head;
  for (; at <= last; at += kCacheLine) Simd::copy_line(to + at, from + at, kStreams);
  if (at < bytes) kStreams ? stream(at, bytes) : Simd::copy_line(to + last, from + last, false);
}

template <class Simd, CopyForm kForm>
void copy_wide_rows(const TableView table, const IdView ids, std::byte* out, int64_t begin,
                    int64_t end) {
  const int64_t bytes = table.row_bytes;
  const int64_t fetched = kForm.lines == 0 ? bytes : kForm.lines * kCacheLine;
  const auto locate = [&](int64_t i) { return row_or_null(table, ids[i]); };
  const auto prefetch = [&](const std::byte* row) {
    const auto address = reinterpret_cast<uintptr_t>(row);  // which may be null
    for (int64_t at = 0; at < fetched; at += kCacheLine) {
      prefetch_line(reinterpret_cast<void*>(address + at));
    }
  };
  std::byte* next = out + begin * bytes;
  const auto copy = [&](int64_t, const std::byte* row) {
    std::byte* to = std::exchange(next, next + bytes);
    if (row == nullptr) [[unlikely]]
      return void(memset(to, 0, bytes));
    copy_wide_row<Simd, kForm.streams>(to, row, bytes);
  };
  visit_prefetched(begin, end, kRowsAhead, locate, prefetch, copy);
  if (kForm.streams) Simd::finish_streaming();
}

template <class Simd, CopyForm kForm>
void gather_wide(TableView table, IdView ids, std::byte* out, int64_t begin, int64_t end) {
  auto body = [&](Simd) { copy_wide_rows<Simd, kForm>(table, ids, out, begin, end); };
  if constexpr (std::is_same_v<Simd, Avx512>) {
    run_with_avx512(body);
  } else {
    run_with_avx2(body);
  }
}

}  // namespace

WideGather choose_wide_gather(InstructionSet set, int64_t row_bytes, bool streaming) {
  if (!has_avx2(set) || row_bytes <= 256) return nullptr;
  streaming &= row_bytes % 16 == 0;
  if (set == InstructionSet::avx2) {
    return streaming ? gather_wide<Avx2, kStreamed> : gather_wide<Avx2, kPlain>;
  }
  // The fastest forms on Zen 5. Sixteen rows that are longer would crowd the first-level cache.
  if (row_bytes <= 1024) {
    const bool whole_lines = streaming && row_bytes % kCacheLine == 0;
    return whole_lines ? gather_wide<Avx512, kStreamedWhole> : gather_wide<Avx512, kPlain>;
  }
  return streaming ? gather_wide<Avx512, kStreamed> : gather_wide<Avx512, kPlain>;
}
#else
WideGather choose_wide_gather(InstructionSet, int64_t, bool) { return nullptr; }
#endif

}  // namespace wholestore::cpu
