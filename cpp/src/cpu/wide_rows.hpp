#pragma once

#include "common/views.hpp"
#include "cpu/simd.hpp"

namespace wholestore::cpu {

// Copies the rows of the ids in [begin, end) to their places in `out`. An id that names no row
// gives zeros.
using WideGather = void (*)(TableView table, IdView ids, std::byte* out, int64_t begin,
                            int64_t end);

// The loop for rows of many cache lines, or null where the general loops of gather.cpp do as well.
// `streaming` allows stores past the caches, for an `out` that is aligned to 16 bytes.
WideGather choose_wide_gather(InstructionSet set, int64_t row_bytes, bool streaming);

}  // namespace wholestore::cpu
