#include "cuda/sorted_ids.cuh"

#include <bit>
#include <cub/device/device_radix_sort.cuh>

namespace wholestore::gpu {
namespace {

__global__ void make_keys_kernel(Routing routing, IdView ids, uint64_t* keys, int32_t* positions) {
#pragma unroll 1
  for (int64_t i = first_item(); i < ids.count; i += item_stride()) {
    const int64_t id = ids[i];
    keys[i] = id >= 0 && id < routing.rows ? routing.key_of(id) : routing.rows;
    positions[i] = static_cast<int32_t>(i);
  }
}

}  // namespace

SortedIds::SortedIds(Workspace& workspace, int64_t count, int64_t rows)
    : key_bits_(std::bit_width(static_cast<uint64_t>(rows) | 1)),
      keys_(workspace.take<uint64_t>(count)),
      sorted_keys_(workspace.take<uint64_t>(count)),
      positions_(workspace.take<int32_t>(count)) {
  check(cub::DeviceRadixSort::SortPairs(nullptr, scratch_bytes_, keys_, sorted_keys_, positions_,
                                        positions_, static_cast<int>(count), 0, key_bits_),
        "size a sort");
  scratch_ = workspace.take<std::byte>(scratch_bytes_);
}

void SortedIds::sort(const Routing& routing, IdView ids, int32_t* order,
                     const Execution& execution) const {
  launch_items(make_keys_kernel, ids.count, execution, routing, ids, keys_, positions_);
  size_t bytes = scratch_bytes_;
  check(cub::DeviceRadixSort::SortPairs(scratch_, bytes, keys_, sorted_keys_, positions_, order,
                                        static_cast<int>(ids.count), 0, key_bits_,
                                        stream_of(execution)),
        "sort ids");
}

}  // namespace wholestore::gpu
