#pragma once

#include <raft/random/detail/rng_device.cuh>
#include <raft/random/rng_state.hpp>

#include "common/random.hpp"

namespace wholestore::gpu {

using DeviceState = raft::random::detail::DeviceState<raft::random::detail::PCGenerator>;

inline DeviceState device_state(RandomState state) {
  return DeviceState(raft::random::RngState(state.seed, state.subsequence, raft::random::GenPC));
}

// One node's draws from RAFT's generator.
class Generator {
 public:
  __device__ Generator(DeviceState state, int64_t node) : generator_(for_node(state, node), 0) {}

  __device__ int64_t below(int64_t bound) {
    return bound <= UINT32_MAX ? bounded<uint32_t>(bound) : bounded<uint64_t>(bound);
  }

 private:
  __device__ static DeviceState for_node(DeviceState state, int64_t node) {
    state.seed = node_seed(state.seed, state.base_subsequence, node);
    return state;
  }

  template <class Word>
  __device__ int64_t bounded(int64_t bound) {
    const raft::random::detail::UniformIntDistParams<int64_t, Word> range{0, bound, Word(bound)};
    int64_t value;
    raft::random::detail::custom_next(generator_, &value, range, 0, 0);
    return value;
  }

  raft::random::detail::PCGenerator generator_;
};

}  // namespace wholestore::gpu
