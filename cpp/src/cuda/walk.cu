#include "common/walking.hpp"
#include "cuda/launch.cuh"

namespace wholestore::gpu {
namespace {

__global__ void walk_kernel(Walks walks) {
#pragma unroll 1
  for (int64_t i = first_item(); i < walks.count; i += item_stride()) walks.run(i);
}

}  // namespace

void CudaBackend::walk(const Walks& walks, const Execution& execution) {
  const ContextScope scope(context_);
  launch_items(walk_kernel, walks.count, execution, walks);
}

}  // namespace wholestore::gpu
