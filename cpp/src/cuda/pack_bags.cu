#include "cuda/batch.cuh"

namespace wholestore::gpu {
namespace {

using Features = Batch<FeatureBags, 34>;

__global__ void pack_bags_kernel(const __grid_constant__ Features features, int64_t first_index,
                                 PackedArrays to, BadId* report) {
#pragma unroll 1
  for (int64_t i = features.firsts[0] + first_item(); i < features.end; i += item_stride()) {
    const int64_t index = features.index_of(i), item = i - features.firsts[index];
    const FeatureBags& from = features.records[index];
    if (item == 0) to.put_feature(from, first_index + index);
    if (item < from.bags.ids.count) to.put_id(from, item);
    if (item < from.bags.count && !to.put_bag(from, item)) {
      report_bad_id(report, item, BadId::kOffsets - 1);
    }
  }
}

// By a search for each id, which stays in range even where the offsets are malformed.
__global__ void label_ids_kernel(const __grid_constant__ PackedBags call, IdLabels to) {
#pragma unroll 1
  for (int64_t i = first_item(); i < call.bags.ids.count; i += item_stride()) {
    int64_t bag = 0;
#pragma unroll 1
    for (int64_t count = call.bags.count; count > 1; count -= count / 2) {
      bag += call.bags.span(bag + count / 2).first <= i ? count / 2 : 0;
    }
    const int64_t index = call.index_of(bag), id = call.bags.ids[i];
    if (to.ids != nullptr) to.ids[i] = id;
    to.table_of[i] = call.feature(index).label(id);
    to.cell_of[i] = static_cast<int32_t>(call.cell(index, bag));
  }
}

}  // namespace

void CudaBackend::pack_bags(std::span<const FeatureBags> features, const PackedArrays& to,
                            const Execution& execution) {
  const ContextScope scope(context_);
  int64_t first_index = 0;
  for_each_batch<Features>(
      features,
      [](const FeatureBags& from) {
        return std::max({int64_t{1}, from.bags.ids.count, from.bags.count});
      },
      [&](const Features& batch, int64_t items) {
        launch_items(pack_bags_kernel, items, execution, batch, first_index, to, bad_id_);
        first_index += batch.count;
      });
}

void CudaBackend::label_ids(const PackedBags& call, const IdLabels& to,
                            const Execution& execution) {
  const ContextScope scope(context_);
  launch_items(label_ids_kernel, call.bags.ids.count, execution, call, to);
}

}  // namespace wholestore::gpu
