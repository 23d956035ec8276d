#include "cpu/backend.hpp"

namespace wholestore::cpu {

void CpuBackend::fill_normal(const TableView& table, NormalRows normal,
                             const Execution& execution) {
  with_float_type(table.element, [&]<class T>(T) {
    const auto fill = [=](auto, int64_t begin, int64_t end) {
      const auto width = static_cast<int32_t>(table.width());
      for (int64_t row = begin; row < end; ++row) {
        T* values = reinterpret_cast<T*>(table.row(row));
        const uint64_t key = normal.row_key(row);
        for (int32_t column = 0; column < width; ++column) {
          values[column] = from_float<T>(normal.value(key, column));
        }
      }
    };
    for_ranges(execution, table.rows, rows_per_task(table.row_bytes), fill);
  });
}

}  // namespace wholestore::cpu
