#pragma once

#include <span>

#include "common/execution.hpp"
#include "common/routing.hpp"

namespace wholestore {

// Every backend sums this many gradients of an id at a time, in the order of the call, and then
// those sums in order. So a GPU can spread a frequent id over many threads and give the CPU's bits.
inline constexpr int kGradientChunk = 256;

// What one id adds to a sum, where that is not simply a row.
struct GradientTerm {
  const float* row;
  const int32_t* winners;
  float factor;
  int32_t position;

  // From one column of `row`, and of `winners` if there are any.
  WHOLESTORE_HD float of(float gradient, int32_t winner) const {
    return winners != nullptr && winner != position ? 0.0f : gradient * factor;
  }

  float operator[](int64_t column) const {
    return of(row[column], winners != nullptr ? winners[column] : 0);
  }
};

// The gradients of `count` ids. Those of a pooled lookup share their bag's row.
struct GradientArray {
  const float* rows = nullptr;
  int64_t count = 0;
  const int32_t* bag_of = nullptr;
  const float* factors = nullptr;    // one for each id
  const int32_t* winners = nullptr;  // as in PooledLookup

  WHOLESTORE_HD int64_t offset(int64_t position, int64_t width) const {
    return (bag_of != nullptr ? bag_of[position] : position) * width;
  }
};

// Gradient rows, grouped by the distinct ids of a Route.
struct GradientGroups {
  std::span<const GradientArray> arrays;  // on the host; their rows are numbered consecutively
  int64_t width = 0;
  int64_t most_groups = 0;
  const int32_t* order = nullptr;
  const int32_t* starts = nullptr;
  const int64_t* summary = nullptr;
  float scale = 1;  // of each sum

  WHOLESTORE_HD bool has_bad_id() const { return summary[Route::kHasBadId] != 0; }

  // Only the processor that made the route can call this.
  WHOLESTORE_HD int64_t count() const {
    const int64_t distinct = has_bad_id() ? 0 : summary[Route::kDistinct];
    return distinct < most_groups ? distinct : most_groups;
  }

  int64_t rows() const {
    int64_t total = 0;
    for (const GradientArray& array : arrays) total += array.count;
    return total;
  }
};

// Finds a gradient row by its place in the route's order.
class GradientRows {
 public:
  GradientRows(const GradientGroups& groups, Workspace& workspace)
      : order_(groups.order), width_(groups.width) {
    bool pooled = false, weighted = false;
    for (const GradientArray& array : groups.arrays) {
      pooled |= array.bag_of != nullptr;
      weighted |= array.factors != nullptr || array.winners != nullptr;
    }
    if (weighted) {
      terms_ = workspace.take<GradientTerm>(groups.rows());
    } else if (pooled || groups.arrays.size() > 2) {
      addresses_ = workspace.take<const float*>(groups.rows());
    } else if (!groups.arrays.empty()) {
      first_rows_ = groups.arrays.front().rows;
      other_rows_ = groups.arrays.back().rows;
      split_ = groups.arrays.front().count;
    }
  }

  // Whether the backend must first call `list` for each id. One or two plain arrays need no list.
  bool needs_list() const { return addresses_ != nullptr || terms_ != nullptr; }

  // `index` numbers the ids of all arrays, and `position` those of this one.
  WHOLESTORE_HD void list(int64_t index, const GradientArray& array, int64_t position) const {
    const int64_t at = array.offset(position, width_);
    if (terms_ == nullptr) return void(addresses_[index] = array.rows + at);
    terms_[index] = {array.rows + at, array.winners != nullptr ? array.winners + at : nullptr,
                     array.factors != nullptr ? array.factors[position] : 1.0f,
                     static_cast<int32_t>(position)};
  }

  // Where an id's entry in the list lies, if there is a list of addresses.
  const void* entry(int64_t place) const {
    return addresses_ ? addresses_ + order_[place] : nullptr;
  }

  // Then gradients are read with `term`, and not as rows.
  WHOLESTORE_HD bool weighted() const { return terms_ != nullptr; }
  WHOLESTORE_HD const GradientTerm& term(int64_t place) const { return terms_[order_[place]]; }

  WHOLESTORE_HD const float* operator[](int64_t place) const {
    const int64_t position = order_[place];
    if (addresses_ != nullptr) return addresses_[position];
    return position < split_ ? first_rows_ + position * width_
                             : other_rows_ + (position - split_) * width_;
  }

 private:
  const int32_t* order_;
  int64_t width_, split_ = 0;
  const float *first_rows_ = nullptr, *other_rows_ = nullptr;
  const float** addresses_ = nullptr;
  GradientTerm* terms_ = nullptr;
};

}  // namespace wholestore
