#include "cpu/backend.hpp"

namespace wholestore::cpu {
namespace {

void copy_ids(IdView ids, int64_t* to) {
  if (ids.wide) return void(std::copy_n(static_cast<const int64_t*>(ids.data), ids.count, to));
  std::copy_n(static_cast<const int32_t*>(ids.data), ids.count, to);
}

template <class Weight>
void copy_weights(const FeatureBags& from, void* all) {
  Weight* to = static_cast<Weight*>(all) + from.first_id;
  if (from.bags.weights == nullptr) return void(std::fill_n(to, from.bags.ids.count, 1));
  std::copy_n(static_cast<const Weight*>(from.bags.weights), from.bags.ids.count, to);
}

}  // namespace

void CpuBackend::pack_bags(std::span<const FeatureBags> features, const PackedArrays& arrays,
                           const Execution&) {
  const PackedArrays to = arrays;
  for (size_t index = 0; index < features.size(); ++index) {
    const FeatureBags from = features[index];
    to.put_feature(from, index);
    for (int64_t bag = 0; bag < from.bags.count; ++bag) {
      if (!to.put_bag(from, bag)) throw_bad_offsets(bag);
    }
    copy_ids(from.bags.ids, to.ids + from.first_id);
    if (to.weights == nullptr) continue;
    from.bags.wide_weights ? copy_weights<double>(from, to.weights)
                           : copy_weights<float>(from, to.weights);
  }
}

void CpuBackend::label_ids(const PackedBags& call, const IdLabels& labels, const Execution&) {
  const Bags bags = call.bags;
  const IdLabels to = labels;
  if (to.ids != nullptr) copy_ids(bags.ids, to.ids);
  for (int64_t index = 0, first = 0, past = 0; index < call.feature_count; ++index, first = past) {
    const Feature feature = call.feature(index);
    const int64_t begin = call.first_bag(index), end = call.first_bag(index + 1);
    const int64_t step = call.cell_step(index);
    for (int64_t bag = begin, cell = call.cell(index, begin); bag < end; ++bag, cell += step) {
      const BagSpan span = bags.span(bag);
      if (!bags.fits(bag, span) || !feature.takes(span)) throw_bad_offsets(bag);
      std::fill(to.cell_of + span.first, to.cell_of + span.end, static_cast<int32_t>(cell));
      past = span.end;
    }
    std::fill(to.table_of + first, to.table_of + past, feature.table);
    for (int64_t i = first; feature.has_padding && i < past; ++i) {
      to.table_of[i] = feature.label(bags.ids[i]);
    }
  }
}

}  // namespace wholestore::cpu
