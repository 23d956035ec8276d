#pragma once

#include <span>

#include "common/execution.hpp"
#include "common/pooling.hpp"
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
    const bool lost = winners != nullptr && winner != position && winner != kEveryIdWins;
    return lost ? 0.0f : gradient * factor;
  }

  float operator[](int64_t column) const {
    return of(row[column], winners != nullptr ? winners[column] : 0);
  }
};

// The gradients of `count` ids, laid out as a lookup's result. That comes in cells of `unit`
// floats, and an id's row begins at its cell. So a bag's ids share a row, of any table's width.
struct GradientArray {
  const float* rows = nullptr;
  int64_t count = 0;
  int64_t unit = 0;
  const int32_t* cell_of = nullptr;  // without it, each id has a cell
  const float* factors = nullptr;    // one for each id
  const int32_t* winners = nullptr;  // as in PooledLookup

  WHOLESTORE_HD GradientTerm term(int64_t position) const {
    const int64_t at = (cell_of != nullptr ? cell_of[position] : position) * unit;
    return {rows + at, winners != nullptr ? winners + at : nullptr,
            factors != nullptr ? factors[position] : 1.0f, static_cast<int32_t>(position)};
  }
};

// Gradient rows, grouped by the distinct ids of a Route.
struct GradientGroups {
  std::span<const GradientArray> arrays;  // on the host; their rows are numbered consecutively
  int64_t width = 0;                      // of the widest table
  int64_t most_groups = 0;
  const int32_t* order = nullptr;
  const int32_t* starts = nullptr;
  const int64_t* summary = nullptr;  // without it, an update only measures its workspace
  float scale = 1;                   // of each sum

  WHOLESTORE_HD bool has_bad_id() const { return summary[Route::kHasBadId] != 0; }

  // Only the processor that made the route can call this.
  WHOLESTORE_HD int64_t count() const {
    const int64_t distinct = has_bad_id() ? 0 : summary[Route::kDistinct];
    return distinct < most_groups ? distinct : most_groups;
  }

  // Of `order`, which are in a group.
  WHOLESTORE_HD int64_t places() const { return count() == 0 ? 0 : starts[count()]; }

  int64_t rows() const {
    int64_t total = 0;
    for (const GradientArray& array : arrays) total += array.count;
    return total;
  }
};

// Finds a gradient row by its place in the route's order. A list in that order spares the sums two
// loads for each id, of which each would wait for the one before.
class GradientRows {
 public:
  GradientRows(const GradientGroups& groups, Workspace& workspace) : order_(groups.order) {
    bool pooled = false, weighted = false;
    for (const GradientArray& array : groups.arrays) {
      pooled |= array.cell_of != nullptr || array.unit != groups.arrays.front().unit;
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
      unit_ = groups.arrays.front().unit;
    }
    needs_list_ = weighted || pooled || groups.arrays.size() > 2;
    weighted_ = weighted;
  }

  // Whether the backend must first `list` each place. One or two plain arrays need no list.
  WHOLESTORE_HD bool needs_list() const { return needs_list_; }

  WHOLESTORE_HD void list(int64_t place, const GradientTerm& term) const {
    if (weighted_) {
      terms_[place] = term;
    } else {
      addresses_[place] = term.row;
    }
  }

  // Then gradients are read with `term`, and not as rows.
  WHOLESTORE_HD bool weighted() const { return weighted_; }
  WHOLESTORE_HD const GradientTerm& term(int64_t place) const { return terms_[place]; }

  WHOLESTORE_HD const float* operator[](int64_t place) const {
    if (needs_list_) return addresses_[place];
    const int64_t position = order_[place];
    return position < split_ ? first_rows_ + position * unit_
                             : other_rows_ + (position - split_) * unit_;
  }

 private:
  const int32_t* order_;
  int64_t unit_ = 0, split_ = 0;
  const float *first_rows_ = nullptr, *other_rows_ = nullptr;
  const float** addresses_ = nullptr;
  GradientTerm* terms_ = nullptr;
  bool needs_list_, weighted_;
};

}  // namespace wholestore
