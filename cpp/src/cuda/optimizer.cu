#include "cuda/batch.cuh"
#include "cuda/gradient_sums.cuh"

// A team has one distinct id. One launch updates any number of tables of one width and dtype.

namespace wholestore::gpu {
namespace {

struct Target {
  std::byte* weights;
  int64_t rows, first_stacked_row;
  Update update;
  ElementRule rule;
};

// The tables of a step in the GPU's memory, and for each its first group, then the end of the last.
struct Targets {
  Target* records;
  int64_t* first_groups;
  int64_t count;

  Targets part(int64_t first, int64_t end) const {
    return {records + first, first_groups + first, end - first};
  }
};

struct Arriving {
  std::byte* weights;
  int64_t rows;
  Update update;
  Replay replay;
};

using Arrivals = Batch<Arriving, 22>;  // whose items are the rows of the stacked shard

// A thread for each table. `targets` begins with the first of them, and ends with the step's last.
__global__ void place_targets_kernel(const __grid_constant__ Arrivals arrivals, Targets targets,
                                     GradientGroups groups, const int64_t* shard_rows) {
  const int64_t index = first_item();
  if (index >= arrivals.count) return;
  const Arriving& table = arrivals.records[index];
  Update update = table.update;
  if (table.replay.settings != nullptr) {
    update.step += *table.replay.step;
    const Settings settings = *table.replay.settings;
    update.apply(settings, Update::power(settings.beta1, update.number()),
                 Update::power(settings.beta2, update.number()));
  }
  if (table.replay.step != nullptr) *table.replay.step = update.step;
  const int64_t first = arrivals.firsts[index];
  targets.records[index] = {table.weights, table.rows, first, update, ElementRule(update)};
  targets.first_groups[index] = count_below(shard_rows, groups.count(), first);
  if (index + 1 == targets.count) targets.first_groups[index + 1] = groups.count();
}

void place_targets(std::span<const TableUpdate> tables, Targets targets,
                   const GradientGroups& groups, const int64_t* shard_rows,
                   const Execution& execution) {
  for (int64_t index = 0; index < targets.count;) {
    const Targets rest = targets.part(index, targets.count);
    Arrivals arrivals;
    for (; index < targets.count && !arrivals.full(); ++index) {
      const auto& [shard, first_stacked_row, update, replay] = tables[index];
      arrivals.add({shard.base, shard.rows, update, replay}, first_stacked_row, shard.rows);
    }
    launch_items(place_targets_kernel, arrivals.count, execution, arrivals, rest, groups,
                 shard_rows);
  }
}

// The number of groups is known only on the GPU, so blocks loop, and few of them start in vain.
constexpr int64_t kMostUpdateBlocks = 16384;

template <class Weight>
inline constexpr int kWidestPack = sizeof(Weight) == 8 ? 2 : 4;

// Every thread of the block calls this. One in each team advances its row's state, for all.
template <class Weight, int N>
__device__ RowStep begin_rows(const GradientSums& sums, const Target& target, Teams teams,
                              int width, Group group, int64_t row, bool active) {
  __shared__ float partial_sums[kBlockThreads];
  __shared__ RowStep steps[kBlockThreads];
  const Update& update = target.update;
  float total = 0;
  if (active && update.rule == Rule::rowwise_adagrad) {
    const Weight* weights = reinterpret_cast<Weight*>(target.weights) + row * width;
    // A thread's runs of columns follow the width alone, or the sum's bits would depend on where
    // the gradient lies.
    constexpr int kWidest = kWidestPack<Weight>;
    const int run = N == kWidest || width % kWidest == 0 ? kWidest : width & -width;
    for (int column = teams.lane() * run; column < width;
         column += ((column + N) & (run - 1)) != 0 ? N : N + (teams.size() - 1) * run) {
      const Pack<float, N> sum = sums.scaled<N>(group, column);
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
    steps[teams.index()] = update.begin_row(row, total / width);
  }
  __syncthreads();
  return steps[teams.index()];
}

template <class Weight, int N>
__device__ void update_row(const GradientSums& sums, const Target& target, Teams teams, int width,
                           uint32_t index, Group group, int64_t row, RowStep step) {
  const Update& update = target.update;
  Weight* shard = reinterpret_cast<Weight*>(target.weights);
  const uint64_t key = update.row_key(row);
  for (int column = teams.lane() * N; column < width; column += teams.size() * N) {
    const int64_t at = row * width + column;
    Pack<Weight, N> weights = load<Weight, N>(shard + at);
    Pack<float, N> mean{}, squares{};
    if (has_mean(update.rule)) mean = load<float, N>(update.mean + at);
    if (has_squares(update.rule)) squares = load<float, N>(update.squares + at);
    const Pack<float, N> sum = sums.scaled<N>(group, column);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const float weight = to_float(weights.values[k]);
      const float change =
          target.rule.change(update.rule, step, weight, update.decayed(sum.values[k], weight),
                             mean.values[k], squares.values[k]);
      weights.values[k] = moved_by(weights.values[k], change, key, column + k);
    }
    store(shard + at, weights);
    const int32_t slot = update.cache_slots == nullptr ? -1 : update.cache_slots[index];
    if (slot >= 0) weights.store(update.cache_rows + (slot * width + column) * sizeof(Weight));
    if (has_mean(update.rule)) store(update.mean + at, mean);
    if (has_squares(update.rule)) store(update.squares + at, squares);
  }
}

// Left to itself, the compiler spills registers to fit more blocks on a multiprocessor.
template <class Weight, int N>
__global__ void __launch_bounds__(kBlockThreads, kUpdateThreads / kBlockThreads)
    update_rows_kernel(const Target* targets, const int64_t* __restrict__ first_groups, int tables,
                       int width, bool has_row_state, GradientSums sums,
                       const int64_t* __restrict__ shard_rows, Teams teams, BadId* report) {
  sums.pass_on_bad_id(report);
  // There are fewer than 2^31 groups, and numbers of 64 bits would cost the registers of a load.
  // Groups and columns have 32 bits, since with 64 the kernel would spill registers.
  const uint32_t end = first_groups[tables], stride = gridDim.x * teams.in_block();
#pragma unroll 1
  for (uint32_t wanted = first_groups[0] + blockIdx.x * teams.in_block() + teams.index();
       wanted - teams.index() < end; wanted += stride) {
    // The group, its row and its table are found side by side, and then all rows are read at once.
    const uint32_t index = wanted < end ? wanted : end - 1;
    const Group group = sums.group(index);
    const int64_t stacked_row = shard_rows[index];
    const Target& target = targets[last_not_above(first_groups, tables, index)];
    const int64_t row = stacked_row - target.first_stacked_row;
    const bool active = wanted < end && row < target.rows;
    const RowStep step = has_row_state
                             ? begin_rows<Weight, N>(sums, target, teams, width, group, row, active)
                             : RowStep{target.update.learning_rate, target.update.epsilon};
    if (active) update_row<Weight, N>(sums, target, teams, width, wanted, group, row, step);
  }
}

// Of tables that are alike in width and dtype.
void update_alike(std::span<const TableUpdate> tables, Targets targets, const GradientSums& sums,
                  const int64_t* shard_rows, BadId* report, const Execution& execution) {
  const int64_t width = tables.front().shard.width();
  if (width == 0) return;
  const bool has_row_state =
      std::ranges::any_of(tables, [](const auto& table) { return table.update.has_row_state(); });
  sums.sum_chunks({width, targets.first_groups, targets.first_groups + targets.count}, execution);
  with_float_type(tables.front().shard.element, [&](auto number) {
    using Weight = decltype(number);
    // A shard and its state start at a multiple of their row size, so the width aligns them too.
    with_pack_size<kWidestPack<Weight>>(sums.alignment(width), [&](auto n) {
      constexpr int N = decltype(n)::value;
      const Teams teams(width / N);
      const int64_t blocks = ceil_div(sums.groups.most_groups, teams.in_block());
      launch_blocks(update_rows_kernel<Weight, N>, std::min(blocks, kMostUpdateBlocks), execution,
                    targets.records, targets.first_groups, static_cast<int>(targets.count),
                    static_cast<int>(width), has_row_state, sums, shard_rows, teams, report);
    });
  });
}

}  // namespace

size_t CudaBackend::update_rows(std::span<const TableUpdate> tables, const GradientGroups& groups,
                                const int64_t* shard_rows, const Execution& execution) {
  const ContextScope scope(context_);
  const int64_t count = tables.size();
  Workspace workspace(execution);
  const GradientSums sums(groups, workspace);
  const Targets targets{workspace.take<Target>(count), workspace.take<int64_t>(count + 1), count};
  if (!workspace.fits()) return workspace.needed();
  check_updates(tables, groups.width);

  place_targets(tables, targets, groups, shard_rows, execution);
  sums.list(execution);
  for (int64_t first = 0, end = 0; first < count; first = end) {
    const TableView& like = tables[first].shard;
    while (end < count && tables[end].shard.element == like.element &&
           tables[end].shard.row_bytes == like.row_bytes) {
      ++end;
    }
    update_alike(tables.subspan(first, end - first), targets.part(first, end), sums, shard_rows,
                 bad_id_, execution);
  }
  return kDone;
}

}  // namespace wholestore::gpu
