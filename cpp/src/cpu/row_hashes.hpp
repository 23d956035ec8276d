#pragma once

#include "common/row_hashes.hpp"

namespace wholestore::cpu {

void hash_rows(const RowHashes&, int threads);

}  // namespace wholestore::cpu
