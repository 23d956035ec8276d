#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "common/views.hpp"
#include "cpu/id_map.hpp"
#include "cpu/row_log.hpp"

namespace wholestore::cpu {

struct PagedColumn {
  Field field;
  std::byte* frames = nullptr;  // a row for each frame
  // What a row is until it is written. Null for the first column, whose rows the caller fills.
  const std::byte* initial = nullptr;
};

// Slots below `count`, and the ids under which their rows are kept.
struct PagedSlots {
  IdView slots;
  int64_t count = 0;
  Skips skips;
  int64_t first_id = 0;
  const int64_t* keys = nullptr;  // one beside each slot, where an id is not `first_id` + its slot
};

// A write-back cache of a log's rows. A frame holds one id's row in every column.
//
// One thread at a time is the user, who calls `hold` and `release`. One at a time is the loader,
// who makes all other calls. So rows that are resident can be used while others are being read.
class RowPager {
 public:
  static constexpr int64_t kBytesPerFrame = 52;  // beside the rows

  RowPager(std::string prefix, int64_t direct_block, bool use_ring)
      : log(std::move(prefix), direct_block, use_ring) {}

  // Forgets all resident rows, so `write_back` comes first. The caller keeps the memory.
  void arrange(std::vector<PagedColumn> columns, int64_t* ids, int64_t frames);

  // Gives each slot its frame, which keeps its row until `release`. A negative slot stays as it
  // is. Returns the ids that are not resident, whose frames are not valid.
  std::vector<int64_t> hold(const PagedSlots& slots, int64_t* frames, bool writes);
  void release();

  // Reads these rows into frames, from which it first writes others back. If they are `needed`,
  // they are held, and it returns how many frames that takes where there are too few. Otherwise 0.
  int64_t load(std::vector<int64_t> ids, bool needed);

  // After `load`: the ascending ids whose first column was never written, and their frames.
  std::vector<int64_t> unwritten_ids, unwritten_frames;

  // Once those are filled, the loaded rows are resident.
  void publish(bool needed);

  // While nothing is held.
  void write_back();
  void forget(std::span<const int64_t> ids);

  RowLog log;

 private:
  struct Frame {
    uint32_t held_in = 0;    // a turn
    uint32_t hinted_at = 0;  // a count of `rows_asked_`
    bool resident = false, used = false, dirty = false;
  };

  void use(Frame& frame, bool holds);
  bool is_awaited(const Frame& frame) const;
  void take_frames(int64_t count);
  void write_row(int64_t frame);
  void read_rows(const std::function<void()>& write_dirty);

  std::vector<PagedColumn> columns_;
  int64_t* ids_ = nullptr;  // of each frame's row
  std::mutex mutex_;        // for the frames, and what is known of them
  std::vector<Frame> frames_;
  IdTable frame_of_;
  uint32_t turn_ = 1;
  int64_t held_ = 0, hand_ = 0;
  uint32_t rows_asked_ = 0;  // of `load`; it wraps around
  std::vector<int64_t> loaded_ids_, loaded_frames_;
};

}  // namespace wholestore::cpu
