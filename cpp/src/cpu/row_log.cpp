#include "cpu/row_log.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <deque>
#include <future>

#include "cpu/disk.hpp"

namespace wholestore::cpu {
namespace {

constexpr int64_t kRunRecords = 1 << 20;  // a position is its run's number times this, and more
constexpr int64_t kLeastRunBytes = 64 << 10, kMostRunBytes = 256 << 20, kRunsOfLiveBytes = 16;
constexpr int64_t kMostSmallRuns = 32;  // as saves leave them
constexpr int64_t kStagedBytes = 4 << 20, kMostOpenRuns = 128;
constexpr int64_t kOverlappedBytes = 16 << 20, kReadsWorthAThread = 64;
constexpr int64_t kBytesWorthARead = 16 << 10;  // a disk streams these in the time of a random read

bool has_tag(const std::vector<Field>& fields, int64_t tag) {
  return std::ranges::find(fields, tag, &Field::tag) != fields.end();
}

}  // namespace

const std::byte* Run::field_of(const std::byte* record, int64_t tag) const {
  for (const Field& field : fields) {
    if (field.tag == tag) return record;
    record += field.bytes;
  }
  return nullptr;
}

RowLog::RowLog(std::string prefix, int64_t direct_block, bool use_ring)
    : prefix_(std::move(prefix)), direct_block_(direct_block), use_ring_(use_ring) {}

void RowLog::set_fields(std::vector<Field> fields, int64_t buffer_bytes) {
  const auto is_useless = [&](const Run& run) {
    return std::ranges::none_of(run.fields, [&](Field f) { return has_tag(fields, f.tag); });
  };
  if (std::ranges::any_of(runs_, [&](auto& r) { return r.second.live && is_useless(r.second); })) {
    index_.for_each([&](int64_t id, int64_t position) {
      if (is_useless(runs_.at(position / kRunRecords))) erase(id);
    });
  }
  fields_ = std::move(fields);
  buffer_bytes_ = buffer_bytes;
}

// The first of some records that are sorted by position, as far as they have one size. Once it is
// made it needs nothing of the log, which may change or remove their runs.
class RowLog::StagedReads {
 public:
  StagedReads(const RowLog& log, std::span<const Wanted> wanted, int64_t most_bytes)
      : use_ring_(log.use_ring_),
        size_(log.runs_.at(wanted[0].position / kRunRecords).record_bytes) {
    for (const Wanted& each :
         wanted.first(std::min<size_t>(wanted.size(), most_bytes / size_ + 1))) {
      if (files_.empty() || each.position >= files_.back().end_row) {
        const int64_t number = each.position / kRunRecords;
        if (log.runs_.at(number).record_bytes != size_ || files_.size() == kMostOpenRuns) break;
        open(log, number);
      }
      positions_.push_back(each.position);
    }
    wanted_ = wanted.first(positions_.size());
    records_ = std::make_unique_for_overwrite<std::byte[]>(positions_.size() * size_);
  }

  size_t count() const { return wanted_.size(); }

  void fetch() {
    const DiskOutcome outcome = read_rows(files_, size_, positions_, records_.get(), use_ring_);
    if (outcome.failed_file >= 0) {
      throw FileFailure(paths_[outcome.failed_file], "read", outcome.error);
    }
  }

  void deliver(const Sink& sink) const {
    for (size_t i = 0, file = 0; i < count(); ++i) {
      file += positions_[i] >= files_[file].end_row;
      if (wanted_[i].place < 0) continue;
      const std::byte* record = records_.get() + i * size_;
      if (!records_are_intact(record, size_, {&wanted_[i].id, 1})) {
        throw FileFailure(paths_[file], "read", EBADMSG);
      }
      sink(wanted_[i], layouts_[file], record);
    }
  }

 private:
  void open(const RowLog& log, int64_t number) {
    const int64_t block = log.direct_block_;
    layouts_.emplace_back().fields = log.runs_.at(number).fields;
    open_.emplace_back(paths_.emplace_back(log.path_of(number)), O_RDONLY | (block ? O_DIRECT : 0));
    if (!block) posix_fadvise(open_.back().descriptor, 0, 0, POSIX_FADV_RANDOM);
    files_.push_back({.descriptor = open_.back().descriptor,
                      .block = std::max<int64_t>(block, 512),
                      .first_row = number * kRunRecords,
                      .end_row = (number + 1) * kRunRecords});
  }

  bool use_ring_;
  int64_t size_;
  std::span<const Wanted> wanted_;
  std::vector<int64_t> positions_;
  std::unique_ptr<std::byte[]> records_;
  std::deque<OpenRun> open_;  // only for this long, so that many tables need few descriptors
  std::vector<FileRows> files_;
  std::vector<std::string> paths_;
  std::vector<Run> layouts_;
};

void RowLog::read(std::vector<Wanted>& wanted, const Sink& sink,
                  const std::function<void()>& meanwhile) {
  std::ranges::sort(wanted, {}, &Wanted::position);
  std::span<Wanted> rest = wanted;
  if (meanwhile) {
    const auto is_sealed = [&](const Wanted& each) {
      return !is_open(each.position / kRunRecords);
    };
    const auto sealed = rest.first(std::ranges::partition_point(rest, is_sealed) - rest.begin());
    if (sealed.size() < kReadsWorthAThread) {
      meanwhile();
    } else {
      StagedReads first(*this, sealed, kOverlappedBytes);
      auto fetching =
          std::async(std::launch::async | std::launch::deferred, [&] { first.fetch(); });
      meanwhile();
      fetching.get();
      first.deliver(sink);
      rest = rest.subspan(first.count());
    }
    for (Wanted& each : rest) each.position = position_of(each.id);  // cleaning moves records
    if (!std::ranges::is_sorted(rest, {}, &Wanted::position)) {
      std::ranges::sort(rest, {}, &Wanted::position);
    }
  }
  read_sorted(rest, sink);
  counts_.records_read += std::ssize(wanted);
}

void RowLog::read_sorted(std::span<const Wanted> wanted, const Sink& sink) {
  while (!wanted.empty() && is_open(wanted.back().position / kRunRecords)) {
    const std::byte* record = writer_->buffered(wanted.back().position % kRunRecords);
    if (record == nullptr) break;
    sink(wanted.back(), runs_.at(last_run_), record);
    wanted = wanted.first(wanted.size() - 1);
  }
  while (!wanted.empty()) {
    StagedReads reads(*this, wanted, kStagedBytes);
    reads.fetch();
    reads.deliver(sink);
    wanted = wanted.subspan(reads.count());
  }
}

void RowLog::add(int64_t id, const Filler& fill) {
  append(fields_, id, fill);
  ++counts_.records_added;
  counts_.bytes_added += runs_.rbegin()->second.record_bytes - kChecksumBytes;
}

void RowLog::append(const std::vector<Field>& fields, int64_t id, const Filler& fill) {
  if (writer_ != nullptr) {
    const Run& last = runs_.rbegin()->second;
    const bool full = last.records == kRunRecords || last.bytes_of(last.records) >= run_bytes();
    if (full || last.fields != fields) seal();
  }
  if (writer_ == nullptr) {
    Run& run = runs_[++last_run_];  // if its file cannot be made, cleaning removes it
    run.fields = fields;
    run.record_bytes = kChecksumBytes;
    for (const Field& field : fields) run.record_bytes += field.bytes;
    writer_ = std::make_unique<RunWriter>(path_of(last_run_), direct_block_ > 0, run.record_bytes,
                                          buffer_bytes_);
  }
  Run& run = runs_.rbegin()->second;
  fill(writer_->make_room());
  run.live_bits.resize(run.records / 8 + 1);
  mark_dead(index_.set(id, last_run_ * kRunRecords + run.records));
  writer_->add(id);
  run.live_bits.back() |= 1 << run.records++ % 8;
  ++run.live;
  live_bytes_ += run.bytes_of(1);
}

void RowLog::mark_dead(int64_t position) {
  if (position == IdTable::kNone) return;
  Run& run = runs_.at(position / kRunRecords);
  run.live_bits[position % kRunRecords / 8] &= ~(1 << position % 8);
  --run.live;
  live_bytes_ -= run.bytes_of(1);
}

void RowLog::seal() {
  if (writer_ == nullptr) return;
  if (runs_.rbegin()->second.live > 0) writer_->seal();
  counts_.bytes_written += writer_->bytes_written();
  writer_ = nullptr;
}

void RowLog::clean() {
  for (int64_t number = -1; true; number = run_to_clean()) {
    if (number >= 0) copy_live_records(number);
    std::erase_if(runs_, [&](const auto& entry) {
      if (entry.second.live > 0 || is_open(entry.first)) return false;
      cleaned_.push_back(entry.first);
      return true;
    });
    if (keepers_ == 0) {
      for (const int64_t cleaned : std::exchange(cleaned_, {})) unlink(path_of(cleaned).c_str());
    }
    if (run_to_clean() < 0) return;
  }
}

// Or -1. The emptiest is under half live, so cleaning writes fewer bytes than it frees.
int64_t RowLog::run_to_clean() const {
  int64_t bytes = 0, live_bytes = 0, small_runs = 0, emptiest = -1, smallest = -1;
  const auto share_live = [](const Run& run) { return 1.0 * run.live / run.records; };
  for (const auto& [number, run] : runs_) {
    if (is_open(number)) continue;
    bytes += run.bytes_of(run.records);
    live_bytes += run.bytes_of(run.live);
    if (emptiest < 0 || share_live(run) < share_live(runs_.at(emptiest))) emptiest = number;
    if (run.bytes_of(run.records) >= run_bytes() / 16 || run.records == kRunRecords) continue;
    ++small_runs;
    if (smallest < 0 || run.live < runs_.at(smallest).live) smallest = number;
  }
  if (bytes > 2 * live_bytes) return emptiest;
  // Only into the open run, or runs of unlike fields could be copied for ever.
  const bool merges = small_runs > kMostSmallRuns && runs_.at(smallest).fields == fields_;
  return merges ? smallest : -1;
}

void RowLog::copy_live_records(int64_t number) {
  const Run& run = runs_.at(number);
  std::vector<Field> kept = run.fields;
  std::erase_if(kept, [&](Field field) { return !has_tag(fields_, field.tag); });
  const std::vector<int64_t> ids = read_run_ids(path_of(number), run.records, run.record_bytes);
  const bool streams = run.live * kBytesWorthARead >= run.records * run.record_bytes;
  std::vector<Wanted> wanted;
  for (int64_t record = 0; record < run.records; ++record) {
    if (!streams && !run.is_live(record)) continue;
    wanted.push_back({number * kRunRecords + record, ids[record], run.is_live(record) ? 0 : -1});
  }
  read_sorted(wanted, [&](const Wanted& each, const Run&, const std::byte* old) {
    append(kept, each.id, [&](std::byte* record) {
      for (const Field& field : kept) {
        record = std::copy_n(run.field_of(old, field.tag), field.bytes, record);
      }
    });
  });
}

int64_t RowLog::run_bytes() const {
  return std::clamp(live_bytes_ / kRunsOfLiveBytes, kLeastRunBytes, kMostRunBytes);
}

std::vector<int64_t> RowLog::ids_with(int64_t tag) const {
  std::vector<int64_t> ids;
  index_.for_each([&](int64_t id, int64_t position) {
    if (has_tag(runs_.at(position / kRunRecords).fields, tag)) ids.push_back(id);
  });
  return ids;
}

LogCounts RowLog::counts() const {
  LogCounts counts = counts_;
  counts.bytes_written += writer_ == nullptr ? 0 : writer_->bytes_written();
  return counts;
}

}  // namespace wholestore::cpu
