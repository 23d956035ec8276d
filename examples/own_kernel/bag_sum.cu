#include "bag_sum.hpp"

// The view goes by value. Its pointers are the GPU's, wherever the table lies.
__global__ void bag_sum_kernel(wholestore::TableView table, const int64_t* ids, int64_t bag_size,
                               float* out, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) out[i] = sum_of_column(table, ids, bag_size, i);
}

extern "C" int bag_sum(const wholestore::TableView* table, const int64_t* ids, int64_t bag_size,
                       float* out, int64_t count, cudaStream_t stream) {
  bag_sum_kernel<<<count / 256 + 1, 256, 0, stream>>>(*table, ids, bag_size, out, count);
  return cudaGetLastError();
}
