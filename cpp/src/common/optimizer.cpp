#include "common/optimizer.hpp"

#include "common/element.hpp"
#include "common/error.hpp"

namespace wholestore {

void check_updates(std::span<const TableUpdate> tables, int64_t width) {
  int64_t end = 0;
  for (const TableUpdate& table : tables) {
    with_float_type(table.shard.element, [](auto) {});
    if (table.shard.width() > width || table.first_stacked_row < end) {
      throw Error(Error::Kind::bad_value,
                  "stacked tables must follow one another, and be no wider than their gradients");
    }
    end = table.first_stacked_row + table.shard.rows;
  }
}

}  // namespace wholestore
