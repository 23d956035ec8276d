#include "cpu/backend.hpp"
#include "cpu/check_ids.hpp"

namespace wholestore::cpu {

void CpuBackend::stack_ids(std::span<const StackedLookup> lookups, int64_t* __restrict out,
                           const Execution&) {
  for (const StackedLookup lookup : lookups) {
    check_ids(instructions_, lookup.ids, lookup.rows(), {.negative = true});
    for (int64_t i = 0; i < lookup.ids.count; ++i) *out++ = lookup.stacked(lookup.ids[i]);
  }
}

void CpuBackend::stack_labelled_ids(const LabelledIds& labelled, int64_t* __restrict out,
                                    const Execution&) {
  const LabelledIds call = labelled;
  for (int64_t i = 0; i < call.count; ++i) {
    const StackedTable* table = call.table(i);
    const int64_t id = call.ids[i];
    if (table != nullptr && (id < 0 || id >= table->rows())) throw_bad_id(id, table->rows());
    out[i] = table != nullptr ? table->stacked(id) : -1;
  }
}

}  // namespace wholestore::cpu
