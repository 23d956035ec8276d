#include "cpu/claimed_writes.hpp"

#include <atomic>
#include <thread>

#include "cpu/row_access.hpp"
#include "cpu/tally.hpp"
#include "cpu/thread_pool.hpp"

namespace wholestore::cpu {
namespace {

constexpr uint32_t kHeldRows = 8192, kStep = 64, kMostGroups = kHeldRows / (4 * kStep);
constexpr int64_t kBytesOfClaim = 64 << 10;  // whose writing takes far longer than claiming them
constexpr int64_t kStreamedBytes = 2 << 20;  // from which on a call's rows outgrow a core's cache

// A writer says how one row is fetched and written. Its sizes may be constants.
template <class Size = int64_t>
struct Copier {
  Size row_bytes, value_bytes;

  void prefetch(const std::byte* row) const { prefetch_row(row, row_bytes); }
  void write(auto, std::byte* row, const std::byte* from) const { copy_row(row, from, row_bytes); }
  void finish(auto) const {}
};

template <class Mover>
struct Caster : Copier<> {
  void write(auto simd, std::byte* row, const std::byte* from) const {
    Mover::move(simd, row, from, row_bytes / Mover::kToSize);
  }
};

template <class T>
struct Adder : Copier<> {
  void write(auto, std::byte* row, const std::byte* from) const {
    T* __restrict sum = reinterpret_cast<T*>(row);
    const T* __restrict term = reinterpret_cast<const T*>(from);
    for (int64_t column = 0; column < row_bytes / int64_t{sizeof(T)}; ++column)
      sum[column] = add(sum[column], term[column]);
  }
};

// Writes whole cache lines without reading them first, which saves more than the claims cost. A row
// has at least one.
struct Streamer : Copier<> {
  void prefetch(const std::byte* row) const {
    if (row_bytes % kCacheLine != 0) prefetch_line(row), prefetch_line(row + row_bytes - 1);
  }

  void write(auto simd, std::byte* row, const std::byte* from) const {
    const int64_t first = -reinterpret_cast<uintptr_t>(row) % kCacheLine;
    const int64_t end = row_bytes - (row_bytes - first) % kCacheLine;
    if (first > 0) copy_row(row, from, first);
    simd.stream(row + first, from + first, end - first);
    if (end < row_bytes) copy_row(row + end, from + end, row_bytes - end);
  }

  void finish(auto simd) const { simd.finish_streaming(); }
};

template <class Mover>
struct CastStreamer : Streamer {
  static constexpr int64_t kMostBytes = 16 << 10;

  void write(auto simd, std::byte* row, const std::byte* from) const {
    alignas(kCacheLine) std::byte cast[kMostBytes];
    Mover::move(simd, cast, from, row_bytes / Mover::kToSize);
    Streamer::write(simd, row, cast);
  }
};

// The waits of one call's threads. All end once one is interrupted or reaches its limit.
class Waits {
 public:
  explicit Waits(const Turns& turns) : turns_(turns) {}

  bool have_ended() const { return have_ended_; }

  [[gnu::noinline]] int claim(RowClaims::Range range) {
    constexpr std::chrono::milliseconds kSlice{50};
    for (auto waited = kSlice; !have_ended_; waited += kSlice) {
      const int seat = turns_.claims->claim(range, kSlice);
      if (seat != RowClaims::kBusy) return seat;
      one_was_long_ = true;
      heed_interruptions();
      if (waited >= turns_.limit) have_ended_ = true;
    }
    return RowClaims::kBusy;
  }

  void heed_interruptions() {
    if (!one_was_long_ || have_ended_ || std::this_thread::get_id() != caller_) return;
    if (turns_.is_interrupted()) have_ended_ = true;
  }

 private:
  const Turns& turns_;
  const std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<bool> one_was_long_ = false, have_ended_ = false;
};

// The rows of a call that fall to one of `shares` threads, which are those of a range of the
// hashes. They queue in groups, each for a part of that range, and a group is written under one
// claim once it has enough rows. While another process has a group's range, the other groups go on.
class Share {
 public:
  Share(const TableView& table, IdView ids, const std::byte* values, const Turns& turns,
        Waits& waits, uint32_t share, uint32_t shares, uint32_t groups)
      : table_(table),
        ids_(ids),
        values_(values),
        turns_(turns),
        waits_(waits),
        groups_(groups),
        parts_(shares * groups),
        first_part_(share * groups),
        room_(kHeldRows / groups) {}

  // It stops early if the waits have ended.
  void write(auto simd, auto writer) {
    const auto enough = std::clamp<int64_t>(kBytesOfClaim / writer.row_bytes, 16, room_ / 2);
    // At the end each group that is left has one try, and is then waited for.
    for (int last_passes = 0; last_passes < 2;) {
      ids_.wide ? collect(static_cast<const int64_t*>(ids_.data))
                : collect(static_cast<const int32_t*>(ids_.data));
      const bool is_last = next_ == ids_.count;
      for (uint32_t group = 0; group < groups_; ++group) {
        if (sizes_[group] < (is_last ? 1 : enough)) continue;
        const bool waits = is_last ? last_passes == 1 : sizes_[group] + kStep > room_;
        if (!flush(simd, writer, group, waits) && waits) return;
      }
      last_passes += is_last;
    }
  }

 private:
  // Up to kStep rows. Ids are checked again, since another thread or process may be writing them.
  template <class Id>
  void collect(const Id* ids) {
    const TableView table = table_;
    const int64_t end = ids_.count, first_id = turns_.first_id;
    const uint32_t groups = groups_, parts = parts_, first_part = first_part_, room = room_;
    const auto group_of = [=](int64_t id) {
      return HashPart::number_of(static_cast<uint64_t>(id) + first_id, parts) - first_part;
    };
    const auto queue = [&](int64_t position) {
      const int64_t id = ids[position];
      const uint32_t group = group_of(id);
      if (group >= groups || !table.contains(id)) [[unlikely]]
        return;
      const uint32_t place = group * room + sizes_[group]++;
      rows_[place] = table.row(id), positions_[place] = static_cast<int32_t>(position);
    };
    int64_t i = next_;
    if (parts == groups) {
      for (const int64_t stop = std::min(end, i + kStep); i < stop; ++i) queue(i);
    } else {  // without a branch, since which ids are this thread's cannot be predicted
      int64_t picked[kStep], count = 0;
      for (; i < end && count < kStep; ++i) picked[count] = i, count += group_of(ids[i]) < groups;
      std::for_each(picked, picked + count, queue);
    }
    next_ = i;
  }

  // Returns false if another process has the group's range.
  bool flush(auto simd, const auto writer, uint32_t group, bool waits) {
    const auto value_bytes = writer.value_bytes;
    const int64_t count = sizes_[group];
    const int64_t ahead =
        std::min<int64_t>(count, std::clamp<int64_t>(6144 / writer.row_bytes, 1, 96));
    std::byte* const* rows = rows_ + group * room_;
    const int32_t* positions = positions_ + group * room_;
    const std::byte* values = values_;
    // Before the claim, which keeps that of a small call short.
    for (int64_t k = 0; k < ahead; ++k) writer.prefetch(rows[k]);

    const auto range = RowClaims::range_of(turns_.table, first_part_ + group, parts_);
    RowClaims& claims = *turns_.claims;
    const int seat = waits ? waits_.claim(range) : claims.try_claim(range);
    if (seat == RowClaims::kBusy) return false;
    const auto write = [=](int64_t k) {
      writer.write(simd, rows[k], values + positions[k] * value_bytes);
    };
    const auto write_all = [=](auto prefetch_values) {
      int64_t k = 0;
      for (; k < count - ahead; ++k) writer.prefetch(rows[k + ahead]), prefetch_values(k), write(k);
      for (; k < count; ++k) write(k);
    };
    // A group's values have gaps, which the processor's own prefetcher does not follow. A lone
    // thread will need all the values that come next, and so fetches those in their order.
    const int64_t first = std::max(next_, fetched_);
    if (value_bytes < kCacheLine || groups_ == 1) {
      write_all([](int64_t) {});
    } else if (parts_ == groups_ && first + count <= ids_.count) {
      write_all([=](int64_t k) { prefetch_row(values + (first + k) * value_bytes, value_bytes); });
      fetched_ = first + count - ahead;
    } else {
      write_all([=](int64_t k) {
        prefetch_row(values + positions[k + ahead] * value_bytes, value_bytes);
      });
    }
    writer.finish(simd);
    claims.release(seat);
    sizes_[group] = 0;
    return true;
  }

  const TableView table_;
  const IdView ids_;
  const std::byte* const values_;
  const Turns turns_;
  Waits& waits_;
  const uint32_t groups_, parts_, first_part_, room_;
  int64_t next_ = 0, fetched_ = 0;  // the positions up to which ids are queued, and values fetched
  uint32_t sizes_[kMostGroups] = {};
  std::byte* rows_[kHeldRows];
  int32_t positions_[kHeldRows];
};

InstructionSet instructions() {
  static const InstructionSet set = best_instruction_set();
  return set;
}

// Equal ids fall to one thread and one group, so they are written in order, and the result does not
// depend on the number of threads.
template <class Writer>
bool write_in_turns(const TableView& table, IdView ids, const std::byte* values,
                    const Execution& execution, const Turns& turns, const Writer writer) {
  check_and_count(instructions(), ids, table.rows, execution.tally);
  if (table.row_bytes == 0) return true;
  const auto shares =
      std::clamp<int64_t>(ids.count / rows_per_task(table.row_bytes), 1, execution.threads);
  // Enough that one is likely to be free, whichever the other ranks have.
  const auto wanted = std::clamp<int64_t>(2 * turns.ranks - 1, 3, kMostGroups);
  const int64_t bytes = ids.count / shares * (table.row_bytes + kCacheLine);
  const auto groups = std::clamp<int64_t>(4 * bytes / kBytesOfClaim, 1, wanted);
  Waits waits(turns);
  const auto write_share = [&](int64_t share) {
    with_instruction_set(instructions(), [&](auto simd) {
      Share(table, ids, values, turns, waits, share, shares, groups).write(simd, writer);
    });
  };
  run_tasks(execution.threads, shares, write_share, [&] { waits.heed_interruptions(); });
  return !waits.have_ended();
}

}  // namespace

bool scatter_in_turns(const TableView& table, IdView ids, DenseRows values,
                      const Execution& execution, const Turns& turns) {
  const int64_t bytes = table.row_bytes;
  bool complete = true;
  const auto write = [&](auto writer) {
    complete = write_in_turns(table, ids, values.data, execution, turns, writer);
  };
  const bool streams =
      has_avx2(instructions()) && bytes >= 2 * kCacheLine && ids.count * bytes >= kStreamedBytes;
  if (values.element == table.element) {
    const auto copy = [&]<class Size>(Size size) { write(Copier<Size>{size, size}); };
    streams ? write(Streamer{{bytes, bytes}}) : with_row_size(bytes, copy);
    return complete;
  }
  with_cast_types(values.element, table.element, [&]<class From, class To>(From, To) {
    using Streamed = CastStreamer<CastMover<From, To>>;
    const Copier<> sizes = {bytes, static_cast<int64_t>(bytes / sizeof(To) * sizeof(From))};
    streams&& bytes <= Streamed::kMostBytes ? write(Streamed{{sizes}})
                                            : write(Caster<CastMover<From, To>>{sizes});
  });
  return complete;
}

bool add_in_turns(const TableView& table, IdView ids, const std::byte* values,
                  const Execution& execution, const Turns& turns) {
  bool complete = true;
  with_number_type(table.element, [&]<class T>(T) {
    const Adder<T> adder = {{table.row_bytes, table.row_bytes}};
    complete = write_in_turns(table, ids, values, execution, turns, adder);
  });
  return complete;
}

}  // namespace wholestore::cpu
