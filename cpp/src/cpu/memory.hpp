#pragma once

#include "common/region.hpp"

namespace wholestore::cpu {

inline constexpr size_t kHugePage = 2 << 20;

// Segments that are memfds, mapped at huge-page boundaries.
SegmentDriver& host_segments();

// Gives physical pages, huge where the kernel allows, to part of a new segment. A lack of memory is
// then an error here, and not a bus error at some later write. `address` maps `offset`.
void commit(int descriptor, size_t offset, std::byte* address, size_t bytes, int threads);

// Private memory that starts at a huge-page boundary.
std::byte* map_aligned(size_t bytes, int protection);

}  // namespace wholestore::cpu
