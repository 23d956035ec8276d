#pragma once

#include "cuda/launch.cuh"

namespace wholestore::gpu {

// A stable sort of a call's positions by the routing key of their ids. Ids out of range get the key
// `routing.rows`, and so come last.
class SortedIds {
 public:
  SortedIds(Workspace& workspace, int64_t count, int64_t rows);

  void sort(const Routing& routing, IdView ids, int32_t* order, const Execution& execution) const;

  const uint64_t* keys() const { return sorted_keys_; }

 private:
  int key_bits_;
  uint64_t *keys_, *sorted_keys_;
  int32_t* positions_;
  std::byte* scratch_;
  size_t scratch_bytes_ = 0;
};

}  // namespace wholestore::gpu
