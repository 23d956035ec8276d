#include "cuda/claims.cuh"
#include "cuda/move_rows.cuh"

namespace wholestore::gpu {
namespace {

// The last of equal ids bids lowest.
__device__ uint32_t bid_of(IdView ids, int64_t i) { return static_cast<uint32_t>(ids.count - i); }

// From the end, so that most bids for a frequent id find that they have lost.
__global__ void claim_rows_kernel(IdView ids, HashPart part, Claims claims) {
#pragma unroll 1
  for (int64_t i = ids.count - 1 - first_item(); i >= 0; i -= item_stride()) {
    const int64_t id = ids[i];
    if (part.has(id)) claims.bid(i, id < 0 ? INT64_MAX : id, bid_of(ids, i));
  }
}

// Unless told that 1,024 resident threads will do, ptxas may spill to fit twice as many.
template <class Mover>
__global__ void __launch_bounds__(kBlockThreads, 1024 / kBlockThreads)
    scatter_kernel(TableView table, IdView ids, HashPart part, const std::byte* values,
                   Tiling tiling, Claims claims, Tally tally, BadId* report) {
  RowCount moved;
  const auto locate = [&](int64_t i, bool begins) -> std::byte* {
    const int64_t id = ids[i];
    if (!part.has(id)) return nullptr;
    if (begins) moved.count(tally, table, id);
    if (!table.contains(id)) {
      report_bad_id(report, id, table.rows);
      return nullptr;
    }
    const bool wins = claims.capacity == 0 || claims.winning_bid(i) == bid_of(ids, i);
    return wins ? table.row(id) : nullptr;
  };
  scatter_tiles<Mover>(tiling, values, locate);
  moved.report(tally);
}

}  // namespace

size_t CudaBackend::scatter(const TableView& table, IdView ids, DenseRows values,
                            bool assume_unique, const Execution& execution) {
  const ContextScope scope(context_);
  if (table.row_bytes == 0 || ids.count == 0) {
    check_ids(table, ids, {}, bad_id_, execution);
    return kDone;
  }
  Claims claims;
  if (!assume_unique) {
    Workspace workspace(execution);
    claims = Claims(workspace, ids.count);
    if (!workspace.fits()) return workspace.needed();
    claims.clear(execution);
    launch_items(claim_rows_kernel, ids.count, execution, ids, execution.part, claims);
  }
  with_mover(values.element, alignment_bits(values.data, table.width() * size_of(values.element)),
             table.element, alignment_bits(table.base, table.row_bytes), [&](auto mover) {
               using Mover = decltype(mover);
               const Tiling tiling(ids.count, table.row_bytes / Mover::Target::kBytes);
               launch_blocks(scatter_kernel<Mover>, tiling.tiles(), execution, table, ids,
                             execution.part, values.data, tiling, claims, execution.tally, bad_id_);
             });
  return kDone;
}

}  // namespace wholestore::gpu
