#pragma once

// Stands in for CUB's header of this name.

#include <utility>

#include "scratch.hpp"

namespace cub {

struct DeviceScan {
  template <class T>
  static cudaError_t ExclusiveSum(void* scratch, size_t& bytes, const T* in, T* out, int64_t count,
                                  cudaStream_t = nullptr) {
    if (emulator::only_sizing(scratch, bytes, count)) return cudaSuccess;
    T sum = 0;
    for (int64_t i = 0; i < count; ++i) out[i] = std::exchange(sum, sum + in[i]);
    return cudaSuccess;
  }
};

}  // namespace cub
