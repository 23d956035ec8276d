#include "cpu/backend.hpp"
#include "cpu/row_access.hpp"
#include "cpu/staged_output.hpp"
#include "cpu/tally.hpp"
#include "cpu/wide_rows.hpp"

namespace wholestore::cpu {
namespace {

template <class Mover, class Simd, class Size>
void gather_range(Simd simd, Size row_bytes, const TableView table, const IdView ids,
                  std::byte* out, bool streaming, int64_t begin, int64_t end) {
  const int64_t units = row_bytes / Mover::kFromSize;
  const int64_t out_bytes = units * Mover::kToSize;
  const auto for_each_row = [&](auto&& visit) {
    visit_named_rows(table, row_bytes, ids, begin, end, visit);
  };

  if constexpr (Mover::kToSize > Mover::kFromSize &&
                requires { &Simd::template stream_widened<Half>; }) {
    if (streaming && (reinterpret_cast<uintptr_t>(out) | out_bytes) % 32 == 0) {
      for_each_row([&](int64_t i, const std::byte* row) {
        if (row == nullptr) return void(memset(out + i * out_bytes, 0, out_bytes));
        Simd::stream_widened(reinterpret_cast<float*>(out + i * out_bytes),
                             reinterpret_cast<const typename Mover::Source*>(row), units);
      });
      return Simd::finish_streaming();
    }
  }
  if (!streaming) {
    for_each_row([&](int64_t i, const std::byte* row) {
      if (row == nullptr) return void(memset(out + i * out_bytes, 0, out_bytes));
      Mover::move(simd, out + i * out_bytes, row, units);
    });
  } else if (std::is_same_v<Mover, ByteMover> && out_bytes % 16 == 0) {
    for_each_row([&](int64_t i, const std::byte* row) {
      if (row == nullptr) return void(memset(out + i * out_bytes, 0, out_bytes));
      Simd::stream(out + i * out_bytes, row, out_bytes);
    });
  } else if (std::is_same_v<Mover, ByteMover> && out_bytes % 4 == 0) {
    for_each_row([&](int64_t i, const std::byte* row) {
      if (row == nullptr) return void(memset(out + i * out_bytes, 0, out_bytes));
      Simd::stream_words(out + i * out_bytes, row, out_bytes);
    });
  } else {
    StagedOutput<Simd> staged(out + begin * out_bytes);
    constexpr int64_t kPiece = StagedOutput<Simd>::kMostClaimed / Mover::kToSize;
    for_each_row([&](int64_t, const std::byte* row) {
      for (int64_t done = 0; done < units; done += kPiece) {
        const int64_t piece = std::min(kPiece, units - done);
        std::byte* to = staged.claim(piece * Mover::kToSize);
        if (row == nullptr) {
          memset(to, 0, piece * Mover::kToSize);
        } else {
          Mover::move(simd, to, row + done * Mover::kFromSize, piece);
        }
      }
    });
    staged.finish();
  }
  if (streaming) Simd::finish_streaming();
}

// For a call in which other passes write some of the rows.
template <class Mover, class Simd>
void gather_present(Simd simd, const TableView table, const IdView ids, std::byte* out,
                    bool streaming, int64_t begin, int64_t end) {
  const int64_t units = table.row_bytes / Mover::kFromSize, out_bytes = units * Mover::kToSize;
  // A cache line that two passes share must not be streamed.
  streaming &= std::is_same_v<Mover, ByteMover> &&
               (reinterpret_cast<uintptr_t>(out) | out_bytes) % kCacheLine == 0;
  const auto present = [&](int64_t i) { return ids[i] != kAbsent; };
  visit_chosen_rows(table, ids, begin, end, present, [&](int64_t i, const std::byte* row) {
    if (row == nullptr) return void(memset(out + i * out_bytes, 0, out_bytes));
    if (streaming) return Simd::stream(out + i * out_bytes, row, out_bytes);
    Mover::move(simd, out + i * out_bytes, row, units);
  });
  if (streaming) Simd::finish_streaming();
}

}  // namespace

void CpuBackend::gather(const TableView& table, IdView ids, DenseRows out, Skips skips,
                        const Execution& execution) {
  check_and_count(instructions_, ids, table.rows, execution.tally, skips);
  if (table.row_bytes == 0) return;
  const int64_t out_bytes = table.width() * size_of(out.element);
  const bool streaming = is_worth_streaming(instructions_, out.data, ids.count, out_bytes);
  const WideGather wide = table.element == out.element && !skips.absent
                              ? choose_wide_gather(instructions_, table.row_bytes, streaming)
                              : nullptr;
  if (wide != nullptr) {
    return parallel_for(
        execution.threads, ids.count, rows_per_task(table.row_bytes),
        [&](int64_t begin, int64_t end) { wide(table, ids, out.data, begin, end); });
  }
  const auto in_parallel = [&](auto&& loop) {
    for_ranges(execution, ids.count, rows_per_task(table.row_bytes), loop);
  };
  with_mover(table.element, out.element, [&]<class Mover>(Mover) {
    if (skips.absent) {
      return in_parallel([&](auto simd, int64_t begin, int64_t end) {
        gather_present<Mover>(simd, table, ids, out.data, streaming, begin, end);
      });
    }
    // A function for each size. With all sizes in one, gcc keeps the loops' counters in memory.
    const auto run = [&](auto row_bytes) {
      in_parallel([&](auto simd, int64_t begin, int64_t end) {
        gather_range<Mover>(simd, row_bytes, table, ids, out.data, streaming, begin, end);
      });
    };
    if constexpr (std::is_same_v<Mover, ByteMover>) {
      with_row_size(table.row_bytes, run);
    } else {
      run(table.row_bytes);
    }
  });
}

}  // namespace wholestore::cpu
