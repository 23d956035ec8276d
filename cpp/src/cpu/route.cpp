#include <bit>
#include <utility>

#include "cpu/backend.hpp"
#include "cpu/check_ids.hpp"

namespace wholestore::cpu {
namespace {

constexpr int kMostDigitBits = 13;

// A stable radix sort on `bits` bits from `lowest_bit` up. Returns the array that holds the result.
template <class Entry>
Entry* radix_sort(Entry* entries, Entry* spare, int64_t count, int lowest_bit, int bits) {
  if (count < 128) {
    std::sort(entries, entries + count);
    return entries;
  }
  const int passes = ceil_div(bits, count < 20000 ? 9 : kMostDigitBits);
  for (int pass = 0; pass < passes; ++pass) {
    const int digit_bits = ceil_div(bits, passes);
    const int shift = lowest_bit + pass * digit_bits;
    const uint32_t mask = (1u << digit_bits) - 1;
    const auto digit = [=](Entry entry) { return static_cast<uint32_t>(entry >> shift) & mask; };
    uint32_t next[1 << kMostDigitBits];
    std::fill_n(next, mask + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++next[digit(entries[i])];
    for (uint32_t value = 0, start = 0; value <= mask; ++value) {
      start += std::exchange(next[value], start);
    }
    for (int64_t i = 0; i < count; ++i) spare[next[digit(entries[i])]++] = entries[i];
    std::swap(entries, spare);
  }
  return entries;
}

// An entry holds an id's key above its position in the call.
template <class Entry>
size_t route_with(InstructionSet instructions, const Routing routing, const IdView ids, Skips skips,
                  const Route route, int position_bits, int key_bits, const Execution& execution) {
  Workspace workspace(execution);
  Entry* entries = workspace.take<Entry>(ids.count);
  Entry* spare = workspace.take<Entry>(ids.count);
  if (!workspace.fits()) return workspace.needed();

  std::fill_n(route.summary, Route::kFirstOwner + routing.partition.shards, 0);
  if (const auto bad = find_bad_id(instructions, ids, routing.rows, skips)) {
    route.summary[Route::kHasBadId] = routing.rows + 1;
    route.summary[Route::kBadId] = *bad;
    std::fill_n(route.shard_rows, ids.count, kAbsent);
    return kDone;
  }

  int64_t count = 0;
  for (int64_t i = 0; i < ids.count; ++i) {
    const int64_t id = ids[i];
    if (id < 0 || id >= routing.rows) {
      route.slots[i] = skips.leaves(id) ? kAbsent : -1;
    } else {
      entries[count++] = static_cast<Entry>(routing.key_of(id)) << position_bits | i;
    }
  }
  entries = radix_sort(entries, spare, count, position_bits, key_bits);

  int32_t distinct = 0;
  for (int64_t i = 0, previous = -1; i < count; ++i) {
    const auto key = static_cast<int64_t>(entries[i] >> position_bits);
    const auto position = static_cast<int32_t>(entries[i] & ((Entry{1} << position_bits) - 1));
    // Written whether or not the key is new, to spare a branch that cannot be predicted.
    route.shard_rows[distinct] = key;
    route.starts[distinct] = static_cast<int32_t>(i);
    distinct += key != std::exchange(previous, key);
    route.order[i] = position;
    route.slots[position] = distinct - 1;
  }
  route.starts[distinct] = static_cast<int32_t>(count);
  route.summary[Route::kDistinct] = distinct;
  std::fill(route.shard_rows + distinct, route.shard_rows + ids.count, kAbsent);

  for (int64_t* key = route.shard_rows; key != route.shard_rows + distinct;) {
    const int64_t owner = routing.partition.owner(routing.id_of(*key));
    const int64_t* bounds = routing.partition.starts + owner;
    const int64_t first_key = routing.key_of(bounds[0]);
    int64_t* end =
        std::lower_bound(key, route.shard_rows + distinct, first_key + bounds[1] - bounds[0]);
    route.summary[Route::kFirstOwner + owner] = end - key;
    for (; key != end; ++key) *key -= first_key;
  }
  return kDone;
}

}  // namespace

size_t CpuBackend::route(const Routing& routing, IdView ids, Skips skips, const Route& route,
                         const Execution& execution) {
  const int position_bits = std::bit_width(static_cast<uint64_t>(ids.count));
  const int key_bits = std::bit_width(static_cast<uint64_t>(routing.rows - 1));
  size_t needed;
  with_instruction_set(instructions_, [&](auto) {
    needed = position_bits + key_bits <= 64
                 ? route_with<uint64_t>(instructions_, routing, ids, skips, route, position_bits,
                                        key_bits, execution)
                 : route_with<unsigned __int128>(instructions_, routing, ids, skips, route,
                                                 position_bits, key_bits, execution);
  });
  return needed;
}

}  // namespace wholestore::cpu
