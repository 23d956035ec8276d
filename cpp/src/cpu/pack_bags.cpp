#include "cpu/backend.hpp"

namespace wholestore::cpu {

void CpuBackend::pack_bags(std::span<const FeatureBags> features, const PackedArrays& arrays,
                           const Execution&) {
  const PackedArrays to = arrays;
  for (size_t index = 0; index < features.size(); ++index) {
    const FeatureBags from = features[index];
    to.put_feature(from, index);
    for (int64_t bag = 0; bag < from.bags.count; ++bag) {
      if (!to.put_bag(from, bag)) throw_bad_offsets(bag);
    }
    for (int64_t i = 0; i < from.bags.ids.count; ++i) to.put_id(from, i);
  }
}

void CpuBackend::label_ids(const PackedBags& call, const IdLabels& labels, const Execution&) {
  const Bags bags = call.bags;
  const IdLabels to = labels;
  for (int64_t index = 0; index < call.feature_count; ++index) {
    const Feature feature = call.feature(index);
    const int64_t begin = call.first_bag(index), end = call.first_bag(index + 1);
    const int64_t step = call.cell_step(index);
    for (int64_t bag = begin, cell = call.cell(index, begin); bag < end; ++bag, cell += step) {
      const BagSpan span = bags.span(bag);
      if (!bags.fits(bag, span) || !feature.takes(span)) throw_bad_offsets(bag);
      for (int64_t i = span.first; i < span.end; ++i) {
        const int64_t id = bags.ids[i];
        if (to.ids != nullptr) to.ids[i] = id;
        to.table_of[i] = feature.label(id);
        to.cell_of[i] = static_cast<int32_t>(cell);
      }
    }
  }
}

}  // namespace wholestore::cpu
