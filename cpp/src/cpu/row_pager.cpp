#include "cpu/row_pager.hpp"

#include <algorithm>
#include <cstring>

#include "common/error.hpp"

namespace wholestore::cpu {
namespace {

constexpr int64_t kAhead = 16;  // ids whose entries are on their way to the processor's cache
constexpr int64_t kMostBufferBytes = 1 << 20, kFramesPerBufferedRow = 16;
constexpr int64_t kBytesBetweenCleanings = 16 << 20;

}  // namespace

void RowPager::arrange(std::vector<PagedColumn> columns, int64_t* ids, int64_t frames) {
  std::vector<Field> fields;
  int64_t bytes = 0;
  for (const PagedColumn& column : columns) {
    fields.push_back(column.field);
    bytes += column.field.bytes * frames;
  }
  IdTable frame_of(2 * frames + 1);
  std::vector<Frame> empty(frames);
  log.set_fields(std::move(fields), std::min(bytes / kFramesPerBufferedRow, kMostBufferBytes));
  const std::lock_guard lock(mutex_);
  columns_ = std::move(columns);
  ids_ = ids;
  frames_ = std::move(empty);
  frame_of_ = std::move(frame_of);
  held_ = hand_ = 0;
  rows_asked_ = frames;
}

void RowPager::use(Frame& frame, bool holds) {
  frame.used = true;
  if (holds) held_ += std::exchange(frame.held_in, turn_) != turn_;
}

std::vector<int64_t> RowPager::hold(const PagedSlots& wanted, int64_t* frames, bool writes) {
  const IdView slots = wanted.slots;
  const auto id_at = [&](int64_t i) -> int64_t {
    return wanted.keys != nullptr ? wanted.keys[i] : uint64_t(slots[i]) + wanted.first_id;
  };
  std::vector<int64_t> missing;
  const std::lock_guard lock(mutex_);
  for (int64_t i = 0; i < slots.count; ++i) {
    if (i + kAhead < slots.count) frame_of_.prefetch(id_at(i + kAhead));
    const int64_t slot = slots[i];
    if (slot < 0 ? !wanted.skips.allows(slot) : slot >= wanted.count) {
      throw_bad_id(slot, wanted.count);
    }
    frames[i] = slot < 0 ? slot : frame_of_.find(id_at(i));
    if (slot >= 0 && frames[i] < 0) missing.push_back(id_at(i));
  }
  for (int64_t i = 0; i < slots.count; ++i) {
    if (frames[i] < 0) continue;
    Frame& frame = frames_[frames[i]];
    use(frame, true);
    frame.dirty |= writes;
  }
  return missing;
}

void RowPager::release() {
  const std::lock_guard lock(mutex_);
  held_ = 0;
  if (++turn_ > 0) return;
  for (Frame& frame : frames_) frame.held_in = 0;
  turn_ = 1;
}

int64_t RowPager::load(std::vector<int64_t> ids, bool needed) {
  for (auto* list : {&loaded_ids_, &loaded_frames_, &unwritten_ids, &unwritten_frames}) {
    list->clear();
  }
  if (!std::ranges::is_sorted(ids)) std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  std::vector<int64_t> dirty;
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(ids, [&](int64_t id) {
      const int64_t frame = frame_of_.find(id);
      if (frame < 0) return false;
      use(frames_[frame], needed);
      if (!needed) frames_[frame].hinted_at = rows_asked_++;
      return true;
    });
    const int64_t room = std::ssize(frames_) - held_;
    if (std::ssize(ids) > room) {
      if (needed) return held_ + std::ssize(ids);
      ids.resize(room);
    }
    dirty.reserve(ids.size());
    take_frames(std::ssize(ids));
    for (const int64_t frame : loaded_frames_) {
      if (std::exchange(frames_[frame].dirty, false)) dirty.push_back(frame);
    }
  }
  size_t written = 0;
  const std::function write_dirty = [&] {
    for (int64_t cleaned_at = log.counts().bytes_added; written < dirty.size();) {
      if (written + kAhead < dirty.size()) log.prefetch(ids_[dirty[written + kAhead]]);
      write_row(dirty[written]);
      const int64_t added = log.counts().bytes_added;
      if (++written < dirty.size() && added - cleaned_at < kBytesBetweenCleanings) continue;
      log.clean();
      cleaned_at = added;
    }
  };
  try {
    loaded_ids_ = std::move(ids);
    read_rows(dirty.empty() ? nullptr : write_dirty);
  } catch (...) {
    const std::lock_guard lock(mutex_);
    for (const int64_t frame : std::span(dirty).subspan(written)) {
      frames_[frame].resident = frames_[frame].dirty = true;
      frame_of_.set(ids_[frame], frame);
    }
    throw;
  }
  return 0;
}

// The clock alone would push out the rows of the next batch for those of the one after it.
bool RowPager::is_awaited(const Frame& frame) const {
  return frame.resident && rows_asked_ - frame.hinted_at < frames_.size() * 3 / 4;
}

// The clock's hand spares a row once if it was used since its last round, and an awaited one for
// as long as there are others. A frame counts as held meanwhile, so that it is taken only once.
void RowPager::take_frames(int64_t count) {
  constexpr uint32_t kNever = 0;
  const int64_t frames = std::ssize(frames_);
  loaded_frames_.reserve(count);
  for (int64_t seen = 0; std::ssize(loaded_frames_) < count; ++seen, hand_ = (hand_ + 1) % frames) {
    Frame& frame = frames_[hand_];
    if (frame.held_in == turn_ || std::exchange(frame.used, false)) continue;
    if (seen < 2 * frames && is_awaited(frame)) continue;
    frame.held_in = turn_;
    loaded_frames_.push_back(hand_);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) frame_of_.prefetch(ids_[loaded_frames_[i + kAhead]]);
    Frame& frame = frames_[loaded_frames_[i]];
    frame.held_in = kNever;
    if (std::exchange(frame.resident, false)) frame_of_.erase(ids_[loaded_frames_[i]]);
  }
}

void RowPager::write_row(int64_t frame) {
  log.add(ids_[frame], [this, frame](std::byte* record) {
    for (const auto& [field, frames, _] : columns_) {
      record = std::copy_n(frames + frame * field.bytes, field.bytes, record);
    }
  });
}

// No frame is filled until `write_dirty` has saved the rows that they held.
void RowPager::read_rows(const std::function<void()>& write_dirty) {
  const int64_t count = std::ssize(loaded_ids_);
  std::vector<bool> unwritten(count);
  const auto fill = [&](const RowLog::Wanted& row, const Run& run, const std::byte* record) {
    const int64_t frame = loaded_frames_[row.place];
    for (const auto& [field, frames, initial] : columns_) {
      const std::byte* stored = run.field_of(record, field.tag);
      if (stored == nullptr && (stored = initial) == nullptr) {
        unwritten[row.place] = true;
      } else {
        memcpy(frames + frame * field.bytes, stored, field.bytes);
      }
    }
  };
  const Run without_fields;
  std::vector<RowLog::Wanted> logged, others;
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) log.prefetch(loaded_ids_[i + kAhead]);
    const RowLog::Wanted row = {log.position_of(loaded_ids_[i]), loaded_ids_[i], i};
    (row.position == IdTable::kNone ? others : logged).push_back(row);
  }
  log.read(logged, fill, write_dirty);
  for (const RowLog::Wanted& row : others) fill(row, without_fields, nullptr);
  for (int64_t i = 0; i < count; ++i) {
    if (!unwritten[i]) continue;
    unwritten_ids.push_back(loaded_ids_[i]);
    unwritten_frames.push_back(loaded_frames_[i]);
  }
}

void RowPager::publish(bool needed) {
  const int64_t count = std::ssize(loaded_ids_);
  const std::lock_guard lock(mutex_);
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) frame_of_.prefetch(loaded_ids_[i + kAhead]);
    const int64_t frame = loaded_frames_[i];
    frame_of_.set(ids_[frame] = loaded_ids_[i], frame);
    frames_[frame].resident = true;
    use(frames_[frame], needed);
    frames_[frame].hinted_at = rows_asked_++ - (needed ? frames_.size() : 0);
  }
  loaded_ids_.clear();
}

void RowPager::write_back() {
  const std::lock_guard lock(mutex_);
  for (int64_t frame = 0; frame < std::ssize(frames_); ++frame) {
    if (!frames_[frame].dirty) continue;
    write_row(frame);
    frames_[frame].dirty = false;
  }
}

void RowPager::forget(std::span<const int64_t> ids) {
  const std::lock_guard lock(mutex_);
  for (const int64_t id : ids) {
    if (const int64_t frame = frame_of_.erase(id); frame >= 0) frames_[frame] = {};
    log.erase(id);
  }
}

}  // namespace wholestore::cpu
