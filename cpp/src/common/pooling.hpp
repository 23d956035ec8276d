#pragma once

#include <type_traits>

#include "common/codec.hpp"
#include "common/execution.hpp"

namespace wholestore {

// `none` gives each id its own row, so that plain lookups can share a call with pooled ones.
enum class Pooling : int32_t { none, sum, mean, max };

struct BagSpan {
  int64_t first, end;
};

// One lookup of bags of ids in a table of floats, whose element type the result has, or of
// quantized rows, which give floats.
struct PooledLookup {
  TableView table;
  Codec codec = Codec::int8;
  int32_t coded_width = 0;  // the numbers in a row that `codec` decodes, or 0 for plain rows
  Tally tally;
  IdView ids;
  // Where `table` holds only the rows of the distinct ids: each id's row there, or -1.
  const int32_t* slots = nullptr;
  int64_t id_bound = 0;
  // Each bag's first id, perhaps followed by the end. Without them, bags have `bag_size` ids.
  IdView offsets;
  int64_t bags = 0, bag_size = 0;
  const void* weights = nullptr;  // one for each id, as the type of the sums
  int64_t padding = -1;           // an id that is in no bag and takes no gradient
  Pooling pooling = Pooling::sum;
  std::byte* out = nullptr;

  // What the gradient needs. Each may be null.
  int64_t* trained_ids = nullptr;  // the ids, with -1 for padding
  int32_t* bag_of = nullptr;       // of each id
  int32_t* sizes = nullptr;        // of each bag, without padding
  int32_t* winners = nullptr;      // for each element of a maximum, its id's position, or -1

  bool reads_as(const PooledLookup& other) const {
    if (coded_width == 0) return other.coded_width == 0 && table.element == other.table.element;
    return other.coded_width != 0 && codec == other.codec;
  }

  WHOLESTORE_HD BagSpan span(int64_t bag) const {
    if (offsets.count == 0) return {bag * bag_size, (bag + 1) * bag_size};
    return {offsets[bag], bag + 1 < offsets.count ? offsets[bag + 1] : ids.count};
  }

  // All bags together must hold each id once, in order.
  WHOLESTORE_HD bool fits(int64_t bag, BagSpan ends) const {
    return ends.first >= 0 && ends.first <= ends.end && ends.end <= ids.count &&
           (bag > 0 || ends.first == 0) && (bag + 1 < bags || ends.end == ids.count);
  }

  WHOLESTORE_HD bool leaves_out(int64_t id) const {
    return id == padding && id >= 0 && pooling != Pooling::none;
  }

  WHOLESTORE_HD int64_t row_of(int64_t position) const {
    return slots != nullptr ? slots[position] : ids[position];
  }

  WHOLESTORE_HD int64_t trained_id(int64_t position) const {
    return ids[position] == padding ? -1 : ids[position];
  }
};

// Calls `body` with the type_identity of Plain<the float type> or of Coded<the codec>.
template <template <class> class Plain, template <Codec> class Coded, class Body>
void with_reader(const PooledLookup& lookup, Body&& body) {
  if (lookup.coded_width == 0) {
    with_float_type(lookup.table.element,
                    [&](auto number) { body(std::type_identity<Plain<decltype(number)>>{}); });
  } else {
    with_codec(lookup.codec,
               [&](auto codec) { body(std::type_identity<Coded<decltype(codec)::value>>{}); });
  }
}

template <class Number>
using SumOf = std::conditional_t<std::is_same_v<Number, double>, double, float>;

[[noreturn]] inline void throw_bad_offsets(int64_t bag) {
  throw Error(Error::Kind::bad_value,
              "offsets must start at 0, never fall, and end within the ids, or with "
              "include_last_offset at their end; those of bag " +
                  std::to_string(bag) + " do not");
}

}  // namespace wholestore
