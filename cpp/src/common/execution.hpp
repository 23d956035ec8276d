#pragma once

#include <cstddef>
#include <cstdint>

#include "common/hash_part.hpp"
#include "common/views.hpp"

namespace wholestore {

// Counters of the rows that a table's calls have moved. They are summed over the stripes, which
// keep the blocks of a GPU off each other's cache lines.
struct Tally {
  enum Counter { kOwnRows, kOtherRows, kHits, kMisses, kCounters };
  static constexpr int kStripes = 32, kStripeWords = 16;

  unsigned long long* counters = nullptr;
  int64_t own_first = 0;
  int64_t own_end = 0;

  WHOLESTORE_HD bool owns(int64_t id) const { return (id >= own_first) & (id < own_end); }
};

// What the caller lends to one operation.
//
// An operation that needs more workspace than it was lent does nothing and returns the bytes that
// it needs. Otherwise it returns `kDone`.
struct Execution {
  void* stream = nullptr;  // CUDA backend
  int threads = 1;         // CPU backend
  std::byte* workspace = nullptr;
  size_t workspace_bytes = 0;
  Tally tally = {};
  bool table_on_host = false;  // so a GPU reaches it over a bus that is far slower than its memory
  HashPart part = {};          // of the ids, to which a GPU's scatter keeps
};

inline constexpr size_t kDone = 0;

// Cuts an operation's arrays from the workspace, or measures them where they do not fit.
class Workspace {
 public:
  explicit Workspace(const Execution& execution)
      : base_(reinterpret_cast<uintptr_t>(execution.workspace)), lent_(execution.workspace_bytes) {}

  template <class T>
  T* take(int64_t count) {
    const size_t offset = needed_;
    needed_ += round_up(count * sizeof(T), 256);
    return reinterpret_cast<T*>(base_ + offset);
  }

  bool fits() const { return needed_ <= lent_; }
  size_t needed() const { return needed_; }

 private:
  uintptr_t base_;
  size_t lent_, needed_ = 0;
};

}  // namespace wholestore
