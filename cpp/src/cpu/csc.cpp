#include "cpu/csc.hpp"

#include "common/error.hpp"

namespace wholestore::cpu {

void advance_counters(const NodeCounters range, const IdView targets, int64_t* places) {
  constexpr int64_t kAhead = 32;
  const auto origin = reinterpret_cast<uintptr_t>(range.counters) - 8 * range.first_node;
  for (int64_t i = 0; i < targets.count; ++i) {
    if (i + kAhead < targets.count) {
      __builtin_prefetch(reinterpret_cast<void*>(origin + 8 * uint64_t(targets[i + kAhead])));
    }
    const uint64_t node = static_cast<uint64_t>(targets[i]) - range.first_node;
    if (node >= static_cast<uint64_t>(range.nodes)) {
      throw Error(Error::Kind::bad_value, "the edges changed while the graph was being built");
    }
    const int64_t place = range.counters[node]++;
    if (places != nullptr) places[i] = place;
  }
}

}  // namespace wholestore::cpu
