#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/random.hpp"
#include "cpu/page_allocator.hpp"
#include "cpu/prefetch.hpp"

namespace wholestore::cpu {

// From any int64 to a number that is not negative. It must always have a free entry.
class IdTable {
 public:
  static constexpr int64_t kNone = -1;

  struct Entry {
    int64_t id = 0, value = kNone;
  };
  using Entries = std::vector<Entry, PageAllocator<Entry>>;

  explicit IdTable(int64_t entries = 1) : entries_(entries) {}

  // Not `mix` alone, by whose high bits the keys are divided among the ranks.
  static uint64_t hash(int64_t id) { return derive(0, id); }

  int64_t size() const { return size_; }
  const Entries& entries() const { return entries_; }
  void prefetch(int64_t id) const { prefetch_line(&entries_[home(id)]); }
  int64_t find(int64_t id) const { return entries_[place(id)].value; }

  // This and `erase` return the value that the id had.
  int64_t set(int64_t id, int64_t value) {
    const int64_t old = std::exchange(entries_[place(id)], {id, value}).value;
    size_ += old == kNone;
    return old;
  }

  int64_t erase(int64_t id) {
    size_t gap = place(id);
    const int64_t old = entries_[gap].value;
    if (old == kNone) return old;
    for (size_t at = next(gap); entries_[at].value != kNone; at = next(at)) {
      if (distance(home(entries_[at].id), at) < distance(gap, at)) continue;
      entries_[std::exchange(gap, at)] = entries_[at];
    }
    entries_[gap] = {};
    --size_;
    return old;
  }

 private:
  size_t home(int64_t id) const { return multiply_high(hash(id), entries_.size()); }
  size_t next(size_t at) const { return at + 1 == entries_.size() ? 0 : at + 1; }
  size_t distance(size_t from, size_t to) const {
    return to >= from ? to - from : to + entries_.size() - from;
  }

  size_t place(int64_t id) const {
    size_t at = home(id);
    while (entries_[at].value != kNone && entries_[at].id != id) at = next(at);
    return at;
  }

  Entries entries_;
  int64_t size_ = 0;
};

// One that grows, a part at a time, so that it never takes twice its memory. An id costs between
// 20 and 27 bytes.
class IdMap {
 public:
  void prefetch(int64_t id) const { parts_[part_of(id)].prefetch(id); }
  int64_t find(int64_t id) const { return parts_[part_of(id)].find(id); }
  int64_t erase(int64_t id) { return parts_[part_of(id)].erase(id); }

  int64_t set(int64_t id, int64_t value) {
    IdTable& part = parts_[part_of(id)];
    if (5 * (part.size() + 1) > 4 * std::ssize(part.entries())) {
      IdTable larger(5 * part.size() / 3 + 4);
      for (const IdTable::Entry& entry : part.entries()) {
        if (entry.value != IdTable::kNone) larger.set(entry.id, entry.value);
      }
      part = std::move(larger);
    }
    return part.set(id, value);
  }

  // Calls visit(id, value), which may erase that id.
  template <class Visit>
  void for_each(Visit&& visit) const {
    for (const IdTable& part : parts_) {
      for (const IdTable::Entry& entry : IdTable::Entries(part.entries())) {
        if (entry.value != IdTable::kNone) visit(entry.id, entry.value);
      }
    }
  }

 private:
  static constexpr size_t kParts = 64;

  static size_t part_of(int64_t id) { return IdTable::hash(id) % kParts; }

  std::array<IdTable, kParts> parts_;
};

}  // namespace wholestore::cpu
