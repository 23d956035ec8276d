#include "cuda/gradient_sums.cuh"

#include "cuda/batch.cuh"

namespace wholestore::gpu {
namespace {

using Arrays = Batch<GradientArray, 64>;

// It passes over the ids of other batches' arrays.
__global__ void list_gradients_kernel(const __grid_constant__ Arrays arrays, GradientSums sums) {
  const GradientGroups& groups = sums.groups;
  const auto list = [&](int64_t place, auto note) {
    const int64_t position = groups.order[place];
    if (position < arrays.firsts[0] || position >= arrays.end) return;
    const int64_t index = arrays.index_of(position);
    note(arrays.records[index].term(position - arrays.firsts[index]));
  };
  const int64_t places = groups.places(), heads = sums.has_heads() ? groups.count() : 0;
#pragma unroll 1
  for (int64_t i = first_item(); i < places; i += item_stride()) {
    list(i, [&](const GradientTerm& term) { sums.rows.list(i, term); });
    if (i < heads)
      list(groups.starts[i], [&](const GradientTerm& term) { sums.heads[i] = term.row; });
  }
}

template <int N>
__global__ void __launch_bounds__(kBlockThreads, kUpdateThreads / kBlockThreads)
    sum_chunks_kernel(GradientSums sums, GroupRange range, Teams teams) {
  const GradientGroups& groups = sums.groups;
  const int64_t count = groups.count(), end = count == 0 ? 0 : sums.most_chunks << teams.shift;
#pragma unroll 1
  for (int64_t thread = first_item(); thread < end; thread += item_stride()) {
    const auto chunk = static_cast<int32_t>(thread >> teams.shift);
    // The full chunk that belongs in this row, if there is one, holds this place.
    const int32_t place = chunk * kGradientChunk + kGradientChunk - 1;
    const int64_t group = count_below(groups.starts, count, place + 1) - 1;
    const int32_t first = place - (place - groups.starts[group]) % kGradientChunk;
    if (groups.starts[group + 1] - first < kGradientChunk || !range.has(group)) continue;
    for (int64_t column = teams.lane() * N; column < range.width; column += teams.size() * N) {
      store(sums.chunk_sums + chunk * sums.chunk_stride + column,
            sums.of_places<N>(first, first + kGradientChunk, column));
    }
  }
}

template <int N>
__global__ void __launch_bounds__(kBlockThreads, kUpdateThreads / kBlockThreads)
    sum_gradients_kernel(GradientSums sums, Teams teams, float* out, BadId* report) {
  sums.pass_on_bad_id(report);
  const int64_t width = sums.groups.width, end = sums.groups.count() << teams.shift;
#pragma unroll 1
  for (int64_t thread = first_item(); thread < end; thread += item_stride()) {
    const int64_t index = thread >> teams.shift;
    const Group group = sums.group(index);
    for (int64_t column = teams.lane() * N; column < width; column += teams.size() * N) {
      store(out + index * width + column, sums.scaled<N>(group, column));
    }
  }
}

}  // namespace

uintptr_t GradientSums::alignment(int64_t width) const {
  uintptr_t bytes = alignment_bits(chunk_sums, 0);
  for (const GradientArray& array : groups.arrays) {
    if (width % array.unit != 0) continue;  // it has only rows of other widths
    bytes |=
        alignment_bits(array.rows, array.unit * sizeof(float)) | alignment_bits(array.winners, 0);
  }
  return bytes / sizeof(float) | width;
}

void GradientSums::list(const Execution& execution) const {
  if (!rows.needs_list()) return;
  for_each_batch<Arrays>(
      groups.arrays, [](const GradientArray& array) { return array.count; },
      [&](const Arrays& batch, int64_t count) {
        launch_items(list_gradients_kernel, count, execution, batch, *this);
      });
}

void GradientSums::sum_chunks(GroupRange range, const Execution& execution) const {
  with_pack_size<4>(alignment(range.width), [&](auto n) {
    constexpr int N = decltype(n)::value;
    const Teams teams(range.width / N);
    launch_items(sum_chunks_kernel<N>, most_chunks * teams.size(), execution, *this, range, teams);
  });
}

size_t CudaBackend::sum_gradients(const GradientGroups& groups, float* out,
                                  const Execution& execution) {
  const ContextScope scope(context_);
  if (groups.width == 0) return kDone;
  Workspace workspace(execution);
  const GradientSums sums(groups, workspace);
  if (!workspace.fits()) return workspace.needed();
  sums.list(execution);
  sums.sum_chunks({groups.width}, execution);
  with_pack_size<4>(sums.alignment(groups.width) | alignment_bits(out, 0) / sizeof(float),
                    [&](auto n) {
                      constexpr int N = decltype(n)::value;
                      const Teams teams(groups.width / N);
                      launch_items(sum_gradients_kernel<N>, groups.most_groups * teams.size(),
                                   execution, sums, teams, out, bad_id_);
                    });
  return kDone;
}

}  // namespace wholestore::gpu
