#pragma once

#include <bit>

#include "cuda/pack.cuh"

namespace wholestore::gpu {

// A team of up to 32 neighbouring threads has one row, and its threads take the packs in turns.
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
  // An ordinary store in effect, but one that the compiler cannot split into one for each float.
  __stwb(reinterpret_cast<Word<sizeof pack>*>(to), bits_as<Word<sizeof pack>>(pack));
}

template <int N>
__device__ void add_pack(Pack<float, N>& sum, const Pack<float, N>& term) {
#pragma unroll
  for (int k = 0; k < N; ++k) sum.values[k] += term.values[k];
}

// Where a sum needs more registers than one of plain rows does, and so would spill some.
inline constexpr int kFewerInFlight = (kGradientsInFlight + 1) / 2;

// Of pack(first) to pack(end - 1), in that order.
template <int N, int InFlight = kGradientsInFlight, class PackAt>
__device__ Pack<float, N> sum_packs(int32_t first, int32_t end, PackAt pack) {
  Pack<float, N> sum = pack(first);
#pragma unroll InFlight
  for (int32_t i = first + 1; i < end; ++i) add_pack(sum, pack(i));
  return sum;
}

template <int N>
__device__ Pack<float, N> load_term(const GradientTerm& term, int64_t column) {
  Pack<float, N> pack = load<float, N>(term.row + column);
  Pack<int32_t, N> winners{};
  if (term.winners != nullptr) winners = load<int32_t, N>(term.winners + column);
#pragma unroll
  for (int k = 0; k < N; ++k) pack.values[k] = term.of(pack.values[k], winners.values[k]);
  return pack;
}

// What a team needs of its group. No load for it waits for another.
struct Group {
  int32_t first, end;  // of its places
  const float* only;   // its gradient, if it has one id and that is listed in `heads`
};

// Some of the groups, whose rows have one width.
struct GroupRange {
  int64_t width;
  const int64_t *begin = nullptr, *end = nullptr;  // on the GPU; all groups, if there are none

  __device__ bool has(int64_t group) const {
    return begin == nullptr || (group >= *begin && group < *end);
  }
};

// The sum of each group, for kernels that follow `list` and `sum_chunks`.
//
// That sums every full chunk with a team of its own. Full chunks do not overlap, so the one that
// starts at a place can have row `place / kGradientChunk` of `chunk_sums` to itself.
struct GradientSums {
  GradientGroups groups;
  GradientRows rows;
  int64_t most_chunks;
  int64_t chunk_stride;
  float* chunk_sums = nullptr;
  const float** heads = nullptr;  // most groups have one id, whose row is then one load away

  GradientSums(const GradientGroups& given, Workspace& workspace)
      : groups(given),
        rows(given, workspace),
        most_chunks(given.rows() / kGradientChunk),
        chunk_stride(round_up(given.width, 4)) {
    chunk_sums = workspace.take<float>(most_chunks * chunk_stride);
    if (has_heads()) heads = workspace.take<const float*>(given.most_groups);
  }

  WHOLESTORE_HD bool has_heads() const { return rows.needs_list() && !rows.weighted(); }

  void list(const Execution& execution) const;
  void sum_chunks(GroupRange range, const Execution& execution) const;

  // A number whose lowest set bit is the alignment of every row of that width, in floats.
  uintptr_t alignment(int64_t width) const;

  __device__ Group group(int64_t index) const {
    const int32_t first = groups.starts[index], end = groups.starts[index + 1];
    const float* head = has_heads() ? heads[index] : nullptr;
    return {first, end, end - first == 1 ? head : nullptr};
  }

  // The route knows the id only as it was stacked, so an earlier report is the better one.
  __device__ void pass_on_bad_id(BadId* report) const {
    if (first_item() != 0 || !groups.has_bad_id() || report->rows_plus_one != 0) return;
    report_bad_id(report, groups.summary[Route::kBadId], groups.summary[Route::kHasBadId] - 1);
  }

  template <int N>
  __device__ Pack<float, N> of_places(int32_t first, int32_t end, int64_t column) const {
    if (rows.weighted()) {
      return sum_packs<N, kFewerInFlight>(
          first, end, [&](int32_t i) { return load_term<N>(rows.term(i), column); });
    }
    return sum_packs<N>(first, end, [&](int32_t i) { return load<float, N>(rows[i] + column); });
  }

  template <int N>
  __device__ Pack<float, N> scaled(Group group, int64_t column) const {
    const int32_t first = group.first, end = group.end;
    const int32_t chunks = (end - first) / kGradientChunk, rest = first + chunks * kGradientChunk;
    Pack<float, N> sum{};
    if (group.only != nullptr) {
      sum = load<float, N>(group.only + column);
    } else if (rest < end) {
      sum = of_places<N>(rest, end, column);
    }
    if (chunks > 0) {
      const float* sums = chunk_sums + first / kGradientChunk * chunk_stride + column;
      Pack<float, N> full = sum_packs<N, kFewerInFlight>(
          0, chunks, [&](int32_t i) { return load<float, N>(sums + i * chunk_stride); });
      if (rest < end) add_pack(full, sum);
      sum = full;
    }
#pragma unroll
    for (int k = 0; k < N; ++k) sum.values[k] *= groups.scale;
    return sum;
  }
};

}  // namespace wholestore::gpu
