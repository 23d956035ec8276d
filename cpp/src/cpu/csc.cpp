#include "cpu/csc.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "common/error.hpp"
#include "cpu/prefetch.hpp"

namespace wholestore::cpu {
namespace {

[[noreturn, gnu::noinline]] void throw_changed() {
  throw Error(Error::Kind::bad_value, "the edges changed while the graph was being built");
}

void require_unchanged(bool unchanged) {
  if (!unchanged) throw_changed();
}

template <class Body>
void with_values(const EdgeColumns::Column& column, Body&& body) {
  column.wide ? body(static_cast<int64_t*>(column.data)) : body(static_cast<int32_t*>(column.data));
}

}  // namespace

void count_buckets(const Buckets buckets, const IdView targets, const std::span<int64_t> counts) {
  const Divider<uint64_t> divider(buckets.share);
  for (int64_t i = 0; i < targets.count; ++i) {
    const uint64_t target = targets[i], rank = divider.quotient(target);
    const uint64_t bucket =
        rank * buckets.per_rank + ((target - rank * buckets.share) >> buckets.shift);
    require_unchanged(bucket < counts.size());
    ++counts[bucket];
  }
}

void place_edges(const Buckets buckets, int64_t first_node, const IdView targets,
                 std::span<const IdView> values, int64_t first_id, const std::span<int64_t> cursors,
                 const EdgeColumns& edges) {
  constexpr int64_t kBlock = 2048;
  const uint64_t mask = (1 << buckets.shift) - 1;
  const int64_t capacity = edges.count;
  uint16_t* const low_bits = edges.low_bits;
  for (int64_t first = 0; first < targets.count; first += kBlock) {
    const int64_t count = std::min(kBlock, targets.count - first);
    int64_t places[kBlock];
    for (int64_t k = 0; k < count; ++k) {
      const uint64_t node = static_cast<uint64_t>(targets[first + k]) - first_node;
      require_unchanged(node >> buckets.shift < cursors.size());
      const int64_t place = places[k] = cursors[node >> buckets.shift]++;
      require_unchanged(place < capacity);
      prefetch_line(low_bits + place + 32);
      low_bits[place] = static_cast<uint16_t>(node & mask);
    }
    for (size_t column = 0; column < values.size(); ++column) {
      with_values(edges.columns[column], [&, from = values[column]]<class T>(T* to) {
        for (int64_t k = 0; k < count; ++k) {
          prefetch_line(to + places[k] + 16);
          to[places[k]] = static_cast<T>(from.data ? from[first + k] : first_id + first + k);
        }
      });
    }
  }
}

void sort_bucket(const EdgeColumns& edges, int64_t first, int64_t end,
                 const std::span<int64_t> offsets, void* spare) {
  const std::span low_bits(edges.low_bits + first, end - first);
  std::ranges::fill(offsets, 0);
  for (const uint16_t node : low_bits) {
    require_unchanged(node < offsets.size());
    ++offsets[node];
  }
  std::exclusive_scan(offsets.begin(), offsets.end(), offsets.begin(), first);
  for (const auto& column : edges.columns) {
    std::vector<int64_t> cursors(offsets.begin(), offsets.end());
    with_values(column, [&]<class T>(T* values) {
      const T* unsorted = static_cast<T*>(spare);
      std::copy(values + first, values + end, static_cast<T*>(spare));
      for (const uint16_t node : low_bits) values[cursors[node]++] = *unsorted++;
    });
  }
}

}  // namespace wholestore::cpu
