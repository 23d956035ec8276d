#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cpu/id_map.hpp"
#include "cpu/run_file.hpp"

namespace wholestore::cpu {

// A part of a record: a row, or one of its optimizer's states. No two columns ever have one tag.
struct Field {
  int64_t tag = 0, bytes = 0;

  bool operator==(const Field&) const = default;
};

struct Run {
  std::vector<Field> fields;
  int64_t record_bytes = 0, records = 0, live = 0;
  std::vector<uint8_t> live_bits;  // whether each record is the newest of its id

  bool is_live(int64_t record) const { return live_bits[record / 8] >> record % 8 & 1; }
  int64_t bytes_of(int64_t count) const { return count * (record_bytes + 8); }

  // Null if the run's records lack the field.
  const std::byte* field_of(const std::byte* record, int64_t tag) const;
};

struct LogCounts {
  int64_t records_read = 0, records_added = 0;  // without those of cleaning
  int64_t bytes_added = 0, bytes_written = 0;   // the fields of those added; all that reached files
};

// The newest record of each id that was ever written, in runs that are only appended to. Nothing is
// overwritten, so a checkpoint can share the sealed runs. One thread uses it at a time, and after
// any failure it still has every record.
class RowLog {
 public:
  struct Wanted {
    int64_t position, id, place;  // with a negative place, it is only read along with others
  };
  using Sink = std::function<void(const Wanted&, const Run&, const std::byte* record)>;
  using Filler = std::function<void(std::byte* record)>;

  // Runs are named `prefix`, a number and ".run". `direct_block` is 0 where O_DIRECT fails.
  RowLog(std::string prefix, int64_t direct_block, bool use_ring);

  // The fields of later records. Records that have none of them are dropped.
  void set_fields(std::vector<Field> fields, int64_t buffer_bytes);

  void prefetch(int64_t id) const { index_.prefetch(id); }
  int64_t position_of(int64_t id) const { return index_.find(id); }  // or IdTable::kNone

  // Before any record reaches the sink it calls `meanwhile`, if there is one, while the first reads
  // are under way. That may add other ids, and clean.
  void read(std::vector<Wanted>& wanted, const Sink& sink, const std::function<void()>& meanwhile);
  void add(int64_t id, const Filler& fill);
  void erase(int64_t id) { mark_dead(index_.erase(id)); }

  // Copies the live records of the emptiest runs, until at least half of all records are live.
  void clean();
  void seal();

  // While there are keepers, the files of cleaned runs stay. Any thread may call it.
  void add_keepers(int count) { keepers_ += count; }

  std::string path_of(int64_t run) const { return prefix_ + std::to_string(run) + ".run"; }
  const std::map<int64_t, Run>& runs() const { return runs_; }
  std::vector<int64_t> ids_with(int64_t tag) const;
  LogCounts counts() const;

 private:
  class StagedReads;

  void append(const std::vector<Field>& fields, int64_t id, const Filler& fill);
  void mark_dead(int64_t position);
  void read_sorted(std::span<const Wanted> wanted, const Sink& sink);
  int64_t run_to_clean() const;
  void copy_live_records(int64_t number);
  int64_t run_bytes() const;
  bool is_open(int64_t number) const { return writer_ != nullptr && number == last_run_; }

  std::string prefix_;
  int64_t direct_block_;
  bool use_ring_;
  std::vector<Field> fields_;
  int64_t buffer_bytes_ = 0, last_run_ = -1, live_bytes_ = 0;
  std::map<int64_t, Run> runs_;
  std::unique_ptr<RunWriter> writer_;  // of the last run
  IdMap index_;
  std::vector<int64_t> cleaned_;
  std::atomic<int> keepers_ = 0;
  LogCounts counts_;
};

}  // namespace wholestore::cpu
