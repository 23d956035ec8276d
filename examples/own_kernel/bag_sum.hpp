#pragma once

#include <wholestore/table_view.hpp>

// One number of the result: a column of a float32 table, summed over a bag of `bag_size` ids.
// Ids that name no row are padding.
WHOLESTORE_HD inline float sum_of_column(const wholestore::TableView& table, const int64_t* ids,
                                         int64_t bag_size, int64_t index) {
  const int64_t* bag = ids + index / table.width() * bag_size;
  const int64_t column = index % table.width();
  float sum = 0;
  for (int64_t i = 0; i < bag_size; ++i) {
    if (table.contains(bag[i])) sum += reinterpret_cast<const float*>(table.row(bag[i]))[column];
  }
  return sum;
}
