#include "cuda/batch.cuh"

namespace wholestore::gpu {
namespace {

using Lookups = Batch<StackedLookup, 48>;

__global__ void stack_ids_kernel(const __grid_constant__ Lookups lookups, int64_t* out,
                                 BadId* report) {
#pragma unroll 1
  for (int64_t i = lookups.firsts[0] + first_item(); i < lookups.end; i += item_stride()) {
    const int64_t index = lookups.index_of(i);
    const StackedLookup& lookup = lookups.records[index];
    const int64_t id = lookup.ids[i - lookups.firsts[index]];
    if (id >= lookup.rows()) report_bad_id(report, id, lookup.rows());
    out[i] = lookup.stacked(id);
  }
}

__global__ void stack_labelled_ids_kernel(LabelledIds call, int64_t* out, BadId* report) {
#pragma unroll 1
  for (int64_t i = first_item(); i < call.count; i += item_stride()) {
    const StackedTable* table = call.table(i);
    const int64_t id = call.ids[i];
    if (table == nullptr) {
      out[i] = -1;
    } else if (id < 0 || id >= table->rows()) {
      report_bad_id(report, id, table->rows());
      out[i] = StackedTable::kOutOfRange;
    } else {
      out[i] = table->stacked(id);
    }
  }
}

}  // namespace

void CudaBackend::stack_ids(std::span<const StackedLookup> lookups, int64_t* out,
                            const Execution& execution) {
  const ContextScope scope(context_);
  for_each_batch<Lookups>(
      lookups, [](const StackedLookup& lookup) { return lookup.ids.count; },
      [&](const Lookups& batch, int64_t ids) {
        launch_items(stack_ids_kernel, ids, execution, batch, out, bad_id_);
      });
}

void CudaBackend::stack_labelled_ids(const LabelledIds& call, int64_t* out,
                                     const Execution& execution) {
  const ContextScope scope(context_);
  launch_items(stack_labelled_ids_kernel, call.count, execution, call, out, bad_id_);
}

}  // namespace wholestore::gpu
