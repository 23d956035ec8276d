#include "bag_sum.hpp"

extern "C" int bag_sum(const wholestore::TableView* table, const int64_t* ids, int64_t bag_size,
                       float* out, int64_t count, void* /* stream */) {
  for (int64_t i = 0; i < count; ++i) out[i] = sum_of_column(*table, ids, bag_size, i);
  return 0;
}
