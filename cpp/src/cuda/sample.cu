#include "cuda/generator.cuh"
#include "cuda/scan.cuh"
#include "cuda/weighted.cuh"

namespace wholestore::gpu {
namespace {

__global__ void count_picks_kernel(Frontier frontier, Fanout fanout, int64_t* counts) {
#pragma unroll 1
  for (int64_t i = first_item(); i <= frontier.count; i += item_stride()) {
    counts[i] = i < frontier.count ? count_picks_of(frontier, i, fanout) : 0;
  }
}

__global__ void choose_edges_kernel(Frontier frontier, Fanout fanout, DeviceState state,
                                    Picks picks) {
#pragma unroll 1
  for (int64_t i = first_item(); i < frontier.count; i += item_stride()) {
    if (fanout.takes_all(frontier.degree(i))) continue;
    Generator generator(state, frontier.nodes[i]);
    choose_edges(generator, fanout, frontier.first_edge(i), frontier.degree(i),
                 picks.edges + picks.offsets[i]);
  }
}

// A thread for each pick, so that a hub whose edges are all taken does not hold up the rest.
__global__ void list_edges_kernel(Frontier frontier, Fanout fanout, Picks picks) {
#pragma unroll 1
  for (int64_t pick = first_item(); pick < picks.count; pick += item_stride()) {
    const int64_t i = last_not_above(picks.offsets, frontier.count, pick);
    picks.centres[pick] = frontier.first_position + i;
    if (!frontier.weighted() && fanout.takes_all(frontier.degree(i))) {
      picks.edges[pick] = frontier.first_edge(i) + pick - picks.offsets[i];
    }
  }
}

}  // namespace

size_t CudaBackend::count_picks(const Frontier& frontier, Fanout fanout, int64_t* offsets,
                                const Execution& execution) {
  const ContextScope scope(context_);
  Workspace workspace(execution);
  const PrefixSum<int64_t> prefix_sum(workspace, frontier.count + 1);
  if (!workspace.fits()) return workspace.needed();
  launch_items(count_picks_kernel, frontier.count + 1, execution, frontier, fanout, offsets);
  prefix_sum.run(offsets, execution);
  return kDone;
}

void CudaBackend::pick_edges(const Frontier& frontier, Fanout fanout, RandomState state,
                             const Picks& picks, const Execution& execution) {
  const ContextScope scope(context_);
  if (frontier.weighted()) {
    launch_items(choose_weighted_kernel, frontier.count, execution, frontier, fanout,
                 device_state(state), picks);
    if (!fanout.draws_independently()) {
      launch_blocks(choose_for_hubs_kernel, std::min(frontier.count, kMostHubBlocks), execution,
                    frontier, fanout, device_state(state), picks);
    }
  } else if (fanout.limit > 0) {
    launch_items(choose_edges_kernel, frontier.count, execution, frontier, fanout,
                 device_state(state), picks);
  }
  launch_items(list_edges_kernel, picks.count, execution, frontier, fanout, picks);
}

}  // namespace wholestore::gpu
