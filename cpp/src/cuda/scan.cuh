#pragma once

#include <cub/device/device_scan.cuh>

#include "cuda/launch.cuh"

namespace wholestore::gpu {

// Replaces each of `count` values with the sum of those before it.
template <class T>
class PrefixSum {
 public:
  PrefixSum(Workspace& workspace, int64_t count) : count_(count) {
    T* none = nullptr;
    check(cub::DeviceScan::ExclusiveSum(nullptr, bytes_, none, none, count), "size a scan");
    scratch_ = workspace.take<std::byte>(bytes_);
  }

  void run(T* values, const Execution& execution) const {
    size_t bytes = bytes_;
    check(cub::DeviceScan::ExclusiveSum(scratch_, bytes, values, values, count_,
                                        stream_of(execution)),
          "scan");
  }

 private:
  int64_t count_;
  size_t bytes_ = 0;
  std::byte* scratch_;
};

}  // namespace wholestore::gpu
