#pragma once

#include <span>
#include <type_traits>

#include "common/codec.hpp"
#include "common/execution.hpp"

// A lookup of any number of features. Their bags lie one feature after another, as for FBGEMM. The
// result is counted in cells of `unit` numbers, which divides the width of every feature.

namespace wholestore {

// `none` is for bags of exactly one id, whose padding is read like any other.
enum class Pooling : int32_t { none, sum, mean, max };

// Among the winners of a maximum, for the columns of a feature that has none.
inline constexpr int32_t kEveryIdWins = -2;

struct BagSpan {
  int64_t first, end;
};

struct Bags {
  IdView ids;
  // Each bag's first id, perhaps followed by the end. Without them, bags have `size` ids.
  IdView offsets;
  int64_t count = 0, size = 0;
  const void* weights = nullptr;  // one for each id
  bool wide_weights = false;      // doubles, and not floats

  WHOLESTORE_HD BagSpan span(int64_t bag) const {
    if (offsets.count == 0) return {bag * size, (bag + 1) * size};
    return {offsets[bag], bag + 1 < offsets.count ? offsets[bag + 1] : ids.count};
  }

  // All bags together must hold each id once, in order.
  WHOLESTORE_HD bool fits(int64_t bag, BagSpan ends) const {
    return ends.first >= 0 && ends.first <= ends.end && ends.end <= ids.count &&
           (bag > 0 || ends.first == 0) && (bag + 1 < count || ends.end == ids.count);
  }

  template <class Sum>
  WHOLESTORE_HD Sum weight(int64_t position) const {
    return wide_weights ? static_cast<Sum>(static_cast<const double*>(weights)[position])
                        : static_cast<Sum>(static_cast<const float*>(weights)[position]);
  }
};

// What stays the same from call to call.
struct Feature {
  static constexpr int64_t kKeys = -1;

  TableView rows;  // of floats, or quantized; unused where a buffer is read
  Tally tally;
  int64_t id_bound = 0;  // or kKeys, where every number is an id
  int64_t padding = 0;   // an id that is in no bag and takes no gradient
  int64_t width = 0;
  int64_t cells = 0;       // of one bag
  int64_t first_cell = 0;  // in a sample's row of the result
  int32_t table = 0;       // its number in the set
  int32_t reader = 0;      // the features of one reader are pooled by one call
  Pooling pooling = Pooling::sum;
  bool has_padding = false;

  WHOLESTORE_HD bool allows(int64_t id) const {
    return id_bound == kKeys || static_cast<uint64_t>(id) < static_cast<uint64_t>(id_bound);
  }
  WHOLESTORE_HD bool is_padding(int64_t id) const { return has_padding & (id == padding); }
  WHOLESTORE_HD bool leaves_out(int64_t id) const {
    return is_padding(id) && pooling != Pooling::none;
  }
  WHOLESTORE_HD bool takes(BagSpan bag) const {
    return pooling != Pooling::none || bag.end == bag.first + 1;
  }
  WHOLESTORE_HD int32_t label(int64_t id) const { return is_padding(id) ? ~table : table; }

  // What the gradient of a bag of so many ids is divided by, or 0 if it reaches no row.
  WHOLESTORE_HD int32_t divisor(int32_t size) const {
    return pooling == Pooling::mean ? size : size > 0;
  }
};

// The bags of a call, and where the row of each lies in the result.
struct PackedBags {
  Bags bags;
  int64_t feature_count = 0;
  const Feature* features = nullptr;  // on the processor, or null for `only`, which needs no upload
  Feature only;
  int64_t unit = 1;
  // Either each feature has `batch` bags, and the result a row of `sample_cells` for each sample,
  Divider<uint32_t> batch;
  int64_t sample_cells = 0;
  // or these give each feature's first bag and first cell, and its rows lie together.
  const int64_t *first_bags = nullptr, *first_cells = nullptr;

  WHOLESTORE_HD const Feature& feature(int64_t index) const {
    return features != nullptr ? features[index] : only;
  }

  WHOLESTORE_HD int64_t index_of(int64_t bag) const {
    if (first_bags != nullptr) return last_not_above(first_bags, feature_count, bag);
    return batch.quotient(static_cast<uint32_t>(bag));
  }

  WHOLESTORE_HD int64_t first_bag(int64_t index) const {
    if (index == feature_count) return bags.count;
    return first_bags != nullptr ? first_bags[index] : index * batch.divisor;
  }

  // From one bag of a feature to its next.
  WHOLESTORE_HD int64_t cell_step(int64_t index) const {
    return first_bags != nullptr ? feature(index).cells : sample_cells;
  }

  WHOLESTORE_HD int64_t cell(int64_t index, int64_t bag) const {
    const int64_t first = first_bags != nullptr ? first_cells[index] : feature(index).first_cell;
    return first + (bag - first_bag(index)) * cell_step(index);
  }
};

// For each id of a call, what an exchange and the gradient need to know of it.
struct IdLabels {
  int64_t* ids = nullptr;       // a copy, unless null
  int32_t* table_of = nullptr;  // its table's number, or for padding the complement of that
  int32_t* cell_of = nullptr;   // where its bag's row begins
};

// One feature's bags, on their way into those of a call.
struct FeatureBags {
  Bags bags;
  int64_t first_id = 0, first_bag = 0, first_cell = 0;
};

// The arrays of a PackedBags. A feature without weights gets ones, if there are `weights`.
struct PackedArrays {
  int64_t *ids = nullptr, *offsets = nullptr, *first_bags = nullptr, *first_cells = nullptr;
  void* weights = nullptr;

  WHOLESTORE_HD void put_id(const FeatureBags& from, int64_t position) const {
    const int64_t at = from.first_id + position;
    ids[at] = from.bags.ids[position];
    if (weights == nullptr) return;
    const double weight = from.bags.weights != nullptr ? from.bags.weight<double>(position) : 1;
    if (from.bags.wide_weights) return void(static_cast<double*>(weights)[at] = weight);
    static_cast<float*>(weights)[at] = static_cast<float>(weight);
  }

  // Returns whether the bag is well formed.
  WHOLESTORE_HD bool put_bag(const FeatureBags& from, int64_t bag) const {
    const BagSpan span = from.bags.span(bag);
    const bool fits = from.bags.fits(bag, span);
    offsets[from.first_bag + bag] = from.first_id + (fits ? span.first : 0);
    return fits;
  }

  WHOLESTORE_HD void put_feature(const FeatureBags& from, int64_t index) const {
    first_bags[index] = from.first_bag;
    first_cells[index] = from.first_cell;
  }
};

// Pools the features of one reader, whose rows have one element type or one codec.
struct PooledLookup {
  static constexpr int64_t kNoRow = -1;

  PackedBags call;
  int32_t reader = 0;
  int64_t first_bag = 0, end_bag = 0;  // which enclose all of the reader's
  Element element = Element::f32;      // of the rows, or once they are decoded
  bool coded = false;
  Codec codec = Codec::int8;

  bool buffered = false;  // then `buffer` stands for the rows of each feature
  TableView buffer;
  // Where an id is not its row: the rows of the ids from `first_slot` on. Negative ones are zeros.
  IdView slots;
  int64_t first_slot = 0;
  // With slots in the features' own rows. Malformed offsets must not lead one to another table's.
  const int32_t* table_of = nullptr;

  DenseRows out;  // of `element`, or of floats or doubles that hold every one of those
  // What the gradient needs. Each may be null.
  int32_t* divisors = nullptr;  // for each cell
  int32_t* winners = nullptr;   // for each number of a maximum, its id's position, or -1

  WHOLESTORE_HD bool has_slots() const { return slots.data != nullptr; }

  WHOLESTORE_HD const TableView& rows(const Feature& feature) const {
    return buffered ? buffer : feature.rows;
  }

  // For an id that the feature allows, and that is in its bag.
  WHOLESTORE_HD int64_t row_of(const Feature& feature, int64_t position, int64_t id) const {
    if (!has_slots()) return id;
    const int64_t at = position - first_slot;
    if (static_cast<uint64_t>(at) >= static_cast<uint64_t>(slots.count)) return kNoRow;
    return table_of == nullptr || table_of[position] == feature.label(id) ? slots[at] : kNoRow;
  }
};

// The CPU throws on bad ids and offsets before it writes a row, and a GPU defers them.
class Pooler {
 public:
  virtual void pack_bags(std::span<const FeatureBags>, const PackedArrays&, const Execution&) = 0;
  virtual void label_ids(const PackedBags&, const IdLabels&, const Execution&) = 0;
  // `features` are those of the call, on the host.
  virtual void pool(const PooledLookup&, std::span<const Feature> features, const Execution&) = 0;

 protected:
  ~Pooler() = default;
};

// Calls `body` with the type_identity of Plain<the float type> or of Coded<the codec>.
template <template <class> class Plain, template <Codec> class Coded, class Body>
void with_reader(const PooledLookup& lookup, Body&& body) {
  if (!lookup.coded) {
    with_float_type(lookup.element,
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
              "include_last_offset at their end, and give an Embedding one id in each bag; those "
              "of bag " +
                  std::to_string(bag) + " do not");
}

}  // namespace wholestore
