#include <bit>

#include "cuda/pack.cuh"

// A team of up to 32 neighbouring threads has one distinct id, and its threads take that row's
// packs in turns. Duplicates are summed in the order of the call, so every run gives the same bits.

namespace wholestore::gpu {
namespace {

struct Teams {
  int shift;  // a team has 2^shift threads

  explicit Teams(int64_t packs) : shift(std::bit_width(std::min<uint64_t>(packs, 32) - 1)) {}

  WHOLESTORE_HD int size() const { return 1 << shift; }
  WHOLESTORE_HD int in_block() const { return kBlockThreads >> shift; }
  __device__ int lane() const { return threadIdx.x & (size() - 1); }
  __device__ int index() const { return threadIdx.x >> shift; }
};

template <class T, int N>
__device__ Pack<T, N> load(const T* from) {
  return Pack<T, N>::load(reinterpret_cast<const std::byte*>(from));
}

template <class T, int N>
__device__ void store(T* to, const Pack<T, N>& pack) {
  pack.store(reinterpret_cast<std::byte*>(to));
}

template <int N>
__device__ Pack<float, N> scaled_sum(const GradientGroups& groups, int64_t group, int64_t column) {
  const int64_t first = groups.starts[group], end = groups.starts[group + 1];
  Pack<float, N> sum = load<float, N>(groups.row(first) + column);
#pragma unroll kGradientsInFlight
  for (int64_t place = first + 1; place < end; ++place) {
    const Pack<float, N> term = load<float, N>(groups.row(place) + column);
#pragma unroll
    for (int k = 0; k < N; ++k) sum.values[k] += term.values[k];
  }
#pragma unroll
  for (int k = 0; k < N; ++k) sum.values[k] *= groups.scale;
  return sum;
}

template <int N>
__global__ void __launch_bounds__(kBlockThreads)
    sum_gradients_kernel(GradientGroups groups, Teams teams, float* out) {
  const int64_t end = groups.count << teams.shift;
#pragma unroll 1
  for (int64_t thread = first_item(); thread < end; thread += item_stride()) {
    const int64_t group = thread >> teams.shift;
    for (int64_t column = teams.lane() * N; column < groups.width; column += teams.size() * N) {
      store(out + group * groups.width + column, scaled_sum<N>(groups, group, column));
    }
  }
}

// Every thread of the block calls this. One in each team advances its row's state, for all.
template <class Weight, int N>
__device__ RowStep begin_rows(const GradientGroups& groups, const Update& update, Teams teams,
                              int64_t group, const Weight* weights) {
  __shared__ float partial_sums[kBlockThreads];
  __shared__ RowStep steps[kBlockThreads];
  const bool active = group < groups.count;
  float total = 0;
  if (active && update.rule == Rule::rowwise_adagrad) {
    for (int64_t column = teams.lane() * N; column < groups.width; column += teams.size() * N) {
      const Pack<float, N> sum = scaled_sum<N>(groups, group, column);
      const Pack<Weight, N> weight = load<Weight, N>(weights + column);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const float gradient = update.decayed(sum.values[k], to_float(weight.values[k]));
        total += gradient * gradient;
      }
    }
  }
  partial_sums[threadIdx.x] = total;
  __syncthreads();
  if (active && teams.lane() == 0) {
    const int lanes = update.rule == Rule::rowwise_adagrad ? teams.size() : 1;
    for (int lane = 1; lane < lanes; ++lane) total += partial_sums[threadIdx.x + lane];
    steps[teams.index()] = update.begin_row(update.shard_rows[group], total / groups.width);
  }
  __syncthreads();
  return steps[teams.index()];
}

// Left to itself, the compiler spills registers to fit more blocks on a multiprocessor.
template <class Weight, int N>
__global__ void __launch_bounds__(kBlockThreads, kUpdateThreads / kBlockThreads)
    update_rows_kernel(Weight* shard, GradientGroups groups, Update update, ElementRule rule,
                       Teams teams) {
  const int64_t stride = int64_t{gridDim.x} * teams.in_block();
  for (int64_t first = int64_t{blockIdx.x} * teams.in_block(); first < groups.count;
       first += stride) {
    const int64_t group = first + teams.index();
    const int64_t row = group < groups.count ? update.shard_rows[group] : 0;
    const RowStep step =
        update.has_row_state()
            ? begin_rows<Weight, N>(groups, update, teams, group, shard + row * groups.width)
            : RowStep{update.learning_rate, update.epsilon};
    if (group >= groups.count) continue;

    const uint64_t key = update.row_key(row);
    for (int64_t column = teams.lane() * N; column < groups.width; column += teams.size() * N) {
      const int64_t at = row * groups.width + column;
      Pack<Weight, N> weights = load<Weight, N>(shard + at);
      Pack<float, N> mean{}, squares{};
      if (has_mean(update.rule)) mean = load<float, N>(update.mean + at);
      if (has_squares(update.rule)) squares = load<float, N>(update.squares + at);
      const Pack<float, N> sum = scaled_sum<N>(groups, group, column);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const float weight = to_float(weights.values[k]);
        const float change =
            rule.change(update.rule, step, weight, update.decayed(sum.values[k], weight),
                        mean.values[k], squares.values[k]);
        weights.values[k] = moved_by(weights.values[k], change, key, column + k);
      }
      store(shard + at, weights);
      const int32_t slot = update.cache_slots == nullptr ? -1 : update.cache_slots[group];
      if (slot >= 0) {
        weights.store(update.cache_rows + (slot * groups.width + column) * sizeof(Weight));
      }
      if (has_mean(update.rule)) store(update.mean + at, mean);
      if (has_squares(update.rule)) store(update.squares + at, squares);
    }
  }
}

// A number whose lowest set bit is the alignment of every gradient row, in floats.
uintptr_t alignment_of(const GradientGroups& groups) {
  const uintptr_t bytes =
      alignment_bits(groups.first_rows, 0) | alignment_bits(groups.other_rows, 0);
  return bytes / sizeof(float) | groups.width;
}

}  // namespace

void CudaBackend::sum_gradients(const GradientGroups& groups, float* out,
                                const Execution& execution) {
  const ContextScope scope(context_);
  if (groups.width == 0) return;
  with_pack_size<4>(alignment_of(groups) | alignment_bits(out, 0) / sizeof(float), [&](auto n) {
    constexpr int N = decltype(n)::value;
    const Teams teams(groups.width / N);
    launch_items(sum_gradients_kernel<N>, groups.count * teams.size(), execution, groups, teams,
                 out);
  });
}

void CudaBackend::update_rows(const TableView& shard, const GradientGroups& groups,
                              const Update& update, const Execution& execution) {
  const ContextScope scope(context_);
  if (groups.width == 0) return;
  with_float_type(shard.element, [&](auto number) {
    using Weight = decltype(number);
    // A shard and its state start at a multiple of their row size, so the width aligns them too.
    with_pack_size<sizeof(Weight) == 8 ? 2 : 4>(alignment_of(groups), [&](auto n) {
      constexpr int N = decltype(n)::value;
      const Teams teams(groups.width / N);
      launch_blocks(update_rows_kernel<Weight, N>, ceil_div(groups.count, teams.in_block()),
                    execution, reinterpret_cast<Weight*>(shard.base), groups, update,
                    ElementRule(update), teams);
    });
  });
}

}  // namespace wholestore::gpu
