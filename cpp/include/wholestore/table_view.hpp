#pragma once

#include <cstddef>
#include <cstdint>

#include "wholestore/divider.hpp"

namespace wholestore {

/// What casts and arithmetic need to know of a dtype. Integers wrap, so their sign is not kept, and
/// a complex number counts as two floats. Any other dtype is `bytes`, which can only be moved.
enum class Element : int32_t { bytes, boolean, i8, i16, i32, i64, f16, bf16, f32, f64 };

/// The bytes of one element.
WHOLESTORE_HD constexpr int64_t size_of(Element element) {
  switch (element) {
    case Element::i16:
    case Element::f16:
    case Element::bf16:
      return 2;
    case Element::i32:
    case Element::f32:
      return 4;
    case Element::i64:
    case Element::f64:
      return 8;
    default:
      return 1;
  }
}

/// The last index i below `count` with sorted[i] <= value, or 0 if there is none.
WHOLESTORE_HD inline int64_t last_not_above(const int64_t* sorted, int64_t count, int64_t value) {
  int64_t index = 0;
  while (count > 1) {
    const int64_t half = count / 2;
    index += sorted[index + half] <= value ? half : 0;
    count -= half;
  }
  return index;
}

/// Which shard owns which rows.
struct PartitionView {
  int64_t shards = 1;
  const int64_t* starts = nullptr;  ///< each shard's first row, then the number of rows
  Divider<uint64_t> shard_rows;     ///< set only where shard r starts at r * divisor

  /// The shard of a row.
  WHOLESTORE_HD int64_t owner(int64_t row) const {
    if (shard_rows.divisor != 0) return shard_rows.quotient(row);
    return last_not_above(starts, shards, row);
  }
};

/// A borrowed table, passed to loops and kernels by value. Its pointers are valid on the processor
/// that it was made for.
struct TableView {
  int64_t rows = 0;
  int64_t row_bytes = 0;
  Element element = Element::bytes;
  std::byte* base = nullptr;           ///< row 0, where all rows lie in one address range
  const uintptr_t* origins = nullptr;  ///< otherwise, for each shard, where row 0 would lie
  PartitionView partition;             ///< set only with `origins`

  /// Whether `id` names a row.
  WHOLESTORE_HD bool contains(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(rows);
  }

  /// The first byte of a row, which is aligned for its dtype. The id is not checked.
  WHOLESTORE_HD std::byte* row(int64_t id) const {
    if (origins == nullptr) return base + id * row_bytes;
    return reinterpret_cast<std::byte*>(origins[partition.owner(id)] + id * row_bytes);
  }

  /// The elements of a row.
  WHOLESTORE_HD int64_t width() const { return row_bytes / size_of(element); }
};

}  // namespace wholestore
