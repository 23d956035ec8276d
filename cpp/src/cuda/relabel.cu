#include "cuda/claims.cuh"
#include "cuda/scan.cuh"

// The known nodes and then the neighbours each bid their place in that list, so a node's first
// appearance wins.

namespace wholestore::gpu {
namespace {

__global__ void claim_nodes_kernel(Relabelling job, Claims claims) {
#pragma unroll 1
  for (int64_t i = first_item(); i < job.known + job.neighbours.count; i += item_stride()) {
    const int64_t node = i < job.known ? job.nodes[i] : job.neighbours[i - job.known];
    claims.bid(i, node, static_cast<uint32_t>(i));
  }
}

__global__ void mark_new_kernel(Relabelling job, Claims claims, int32_t* is_new) {
#pragma unroll 1
  for (int64_t i = first_item(); i <= job.neighbours.count; i += item_stride()) {
    is_new[i] = i < job.neighbours.count && claims.winning_bid(job.known + i) == job.known + i;
  }
}

// `new_before[i]` counts the new nodes among the first i neighbours.
__global__ void number_nodes_kernel(Relabelling job, Claims claims, const int32_t* new_before) {
#pragma unroll 1
  for (int64_t i = first_item(); i <= job.neighbours.count; i += item_stride()) {
    if (i == job.neighbours.count) {
      *job.total = job.known + new_before[i];
      continue;
    }
    const int64_t first = claims.winning_bid(job.known + i);
    const int64_t position = first < job.known ? first : job.known + new_before[first - job.known];
    job.positions[i] = position;
    if (first == job.known + i) job.nodes[position] = job.neighbours[i];
  }
}

}  // namespace

size_t CudaBackend::relabel(const Relabelling& job, const Execution& execution) {
  const ContextScope scope(context_);
  const int64_t count = job.neighbours.count;
  Workspace workspace(execution);
  const Claims claims(workspace, job.known + count);
  const PrefixSum<int32_t> prefix_sum(workspace, count + 1);
  int32_t* new_before = workspace.take<int32_t>(count + 1);
  if (!workspace.fits()) return workspace.needed();

  claims.clear(execution);
  launch_items(claim_nodes_kernel, job.known + count, execution, job, claims);
  launch_items(mark_new_kernel, count + 1, execution, job, claims, new_before);
  prefix_sum.run(new_before, execution);
  launch_items(number_nodes_kernel, count + 1, execution, job, claims, new_before);
  return kDone;
}

}  // namespace wholestore::gpu
